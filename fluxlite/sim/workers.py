"""Many seeds, shared among processes."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import count

from fluxlite.errors import Error
from fluxlite.sim.cluster.scenario import Options
from fluxlite.sim.seeds import SeedResult, check_seed

SEEDS_AHEAD = 8  # For each process, so that a slow seed leaves none of the others idle.
GC_THRESHOLD = 100_000  # Little of a world is garbage before all of it is.

_checked = count(1)


def check_seeds(seeds: range, options: Options, processes: int) -> Iterator[SeedResult]:
    """In order."""
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    if processes == 1:
        yield from (_check_and_collect(seed, options) for seed in seeds)
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Workers inherit it, so none prints a traceback.
    pool = ProcessPoolExecutor(
        min(processes, len(seeds)), multiprocessing.get_context("fork"), _follow_parent
    )
    pending: deque[Future[SeedResult]] = deque()
    try:
        for seed in seeds:
            pending.append(pool.submit(_check_and_collect, seed, options))
            if len(pending) > processes * SEEDS_AHEAD:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise Error("a process died while it ran a seed: try the same seeds without --processes") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _check_and_collect(seed: int, options: Options) -> SeedResult:
    result = check_seed(seed, options)
    gc.collect()
    if next(_checked).bit_count() == 1:  # Ever more seldom, since a little of it is garbage later.
        gc.freeze()  # What outlives a seed is mostly modules and caches, which need no second look.
    return result


def _follow_parent() -> None:
    """A worker ends with its parent, however that ends."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

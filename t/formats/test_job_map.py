import random
import tracemalloc

import pytest

from fluxlite.formats.job_map import JobMap
from fluxlite.plugins.job_manager.services.submit import next_id


def outcome(method, *arguments):
    try:
        return method(*arguments)
    except KeyError as error:
        return error.args


def test_it_does_what_a_dict_does():
    chance, made, model = random.Random(1), JobMap(), {}
    ids = [chance.getrandbits(64) & ~1 | low for low in (0, 1) for _ in range(10)]
    ids += [id ^ 1 for id in ids]
    for value in range(5000):
        id = chance.choice(ids)
        name, *arguments = chance.choice(
            [
                *[(name, id) for name in ("get", "pop", "__getitem__", "__delitem__", "__contains__")],
                *[(name, id, value) for name in ("get", "pop", "setdefault", "__setitem__", "__setitem__")],
            ]
        )
        assert outcome(getattr(made, name), *arguments) == outcome(getattr(model, name), *arguments)
        assert len(made) == len(model) and made == model
    assert None not in made and list(made.values()) == [model[id] for id in made]
    assert dict(made.popitem() for _ in model) == model and not made
    with pytest.raises(KeyError):
        made.popitem()


def test_it_grows_in_small_steps_and_gives_its_memory_back():
    ids = [0]
    for request in range(400):
        ids += range(first := next_id(ids[-1], request / 100), first + 256)
    made, largest_bytes = JobMap(), 0
    tracemalloc.start()
    for at in range(0, len(ids), 1000):
        tracemalloc.reset_peak()
        before_bytes = tracemalloc.get_traced_memory()[0]
        made.update(dict.fromkeys(ids[at : at + 1000]))
        largest_bytes = max(largest_bytes, tracemalloc.get_traced_memory()[1] - before_bytes)
    for id in ids:
        del made[id]
    left_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert largest_bytes < 1_000_000 and left_bytes < 10_000

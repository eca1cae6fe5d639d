"""What a scheduler keeps for itself: that its counts are true, and that it works nothing out again in vain.

A wrong count may take many moves to become a wrong grant, and needless work never does.
"""

from math import inf
from typing import Any

from fluxlite.formats.jobspec import Shape
from fluxlite.messages import Message, sched
from fluxlite.messages.resource import ResourcesChanged
from fluxlite.sim.checks.capacity import WHOLE
from fluxlite.sim.checks.scheduling import place_in_line
from fluxlite.sim.trials.scheduler.claims import Claims
from fluxlite.sim.trials.scheduler.placing import Placing
from fluxlite.sim.trials.scheduler.profile import NEVER, Profile
from fluxlite.sim.trials.scheduler.site import INSTANCE, Load, Site, ids, mask
from fluxlite.sim.trials.trial import Broken, expect


class Bookkeeping:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._may_preempt = self._tells_gpus_apart = False
        self._fresh_starts = 0  # That the scheduler has yet to announce.
        self._kept: dict[str, Any] = {}  # What it had worked out when it was last at rest.
        self._only_joined = False  # Since then, jobs have joined the back of the queue, and that is all.
        self._known: set[int] = set()  # Every job that has asked for resources.
        self._looked_at = site.now
        self._in_vain: object = None  # Its record of searches in vain, if it had one and no victims.
        self.has_news = False  # Since then, so that those searches might now succeed.

    def start_afresh(self) -> None:
        holdings = self._site.holdings.values()
        self._may_preempt = any(each.preemptible_at is not None for each in holdings)
        self._tells_gpus_apart = any(each.resources.gpu_shares for each in holdings)
        self._fresh_starts += 1
        self._kept.clear()

    def nodes_changed(self) -> None:
        self._kept.clear()

    def outdate(self, *names: str) -> None:
        self._only_joined = False
        for name in names:
            self._kept.pop(name, None)

    def note(self, message: Message) -> None:
        if isinstance(message, sched.Alloc):
            if message.terms.preemptible_after is not None:
                self._may_preempt = True
            if message.shape.tells_gpus_apart and not self._tells_gpus_apart:
                self._tells_gpus_apart = True
                self._kept.clear()
            is_last = message is max(self._site.waiting.values(), key=place_in_line)
            self._only_joined &= is_last and message.job not in self._known
            self._known.add(message.job)
            return
        self._only_joined = False
        self.has_news |= isinstance(message, sched.Free | ResourcesChanged)
        if isinstance(message, sched.Preemptible):
            self._may_preempt |= message.preemptible_at is not None
        elif isinstance(message, sched.Preempt):
            self._in_vain = None
        elif isinstance(message, sched.SchedulerReady):
            self._fresh_starts -= 1

    def check(self, scheduler: Any) -> None:
        site = self._site
        held = {each.job: each.resources.ranks for each in scheduler.holdings.values()}
        due = {job: each.resources.ranks for job, each in site.holdings.items()}
        expect("I4", "the ranks of the grants", held, due)
        has_victims = any(each.preemptor for each in site.holdings.values())
        self._check_flags(scheduler, has_victims)
        self._check_waiting(scheduler)
        self._check_reuse(scheduler, has_victims)

    def _check_flags(self, scheduler: Any, has_victims: bool) -> None:
        preemption = scheduler.preemption
        expect("tidy", "fresh starts that are not announced", self._fresh_starts, 0)
        expect("tidy", "whether it is ready to preempt", preemption is not None, self._may_preempt)
        expect("tidy", "whether it tells GPUs apart", scheduler.tells_gpus_apart, self._tells_gpus_apart)
        if (self._site.reservations or (preemption and preemption.claims)) and not scheduler.is_restricted:
            raise Broken("order", "the scheduler does not look at reservations and claims")
        if preemption:
            expect(
                "tidy", "a search is due or under way", preemption._changed or preemption._searching, False
            )
            expect("tidy", "whether it reckons with victims", preemption._lowest_victim < inf, has_victims)

    def _check_waiting(self, scheduler: Any) -> None:
        site, backlog = self._site, scheduler.backlog
        for job in [*scheduler.set_aside, *scheduler.reserved_out.requests]:
            if job not in site.waiting or job in backlog.requests:
                raise Broken("tidy", f"job {job} is still set aside")
        for job in getattr(scheduler, "_standing", ()):
            if job not in site.waiting or site.policies[site.waiting[job].queue].planned == 1:
                raise Broken("tidy", f"the planned start of job {job} still stands")
        if any(
            len(page) >= 2 * site.bounds.page_keys for pages in backlog._queues.values() for page in pages
        ):
            raise Broken("I8", "a page of the queue has not been split")

    def _check_reuse(self, scheduler: Any, has_victims: bool) -> None:
        """What it has worked out is kept for as long as it holds, and no longer."""
        site, preemption, held = self._site, scheduler.preemption, set(self._site.holdings)
        now = {
            "catalog": scheduler.catalog,
            "count of what is free": getattr(scheduler, "_graph", None),
            "count of what victims will leave": preemption and preemption._graph,
            "scan": getattr(scheduler, "_scan", None),
            "record of searches in vain": preemption and preemption._hopeless,
        }
        is_quiet = self._only_joined and self._looked_at == site.now and held == self._kept.get("held")
        in_vain = None if has_victims else now["record of searches in vain"] or None
        if self.has_news and in_vain and in_vain is self._in_vain:
            raise Broken("liveness", "the scheduler goes by searches that it made before things changed")
        self._in_vain, self.has_news = in_vain, False
        if has_victims or not is_quiet:
            self.outdate("scan", "record of searches in vain")
        for name, each in now.items():
            if self._kept.get(name) and self._kept[name] is not each:
                raise Broken("tidy", f"the scheduler has made its {name} anew, with no cause")
        self._kept = now | {"held": held}
        may_move = now["scan"] and (scheduler._calendar.next_due <= site.now or now["scan"].has_backfilled)
        self._only_joined = not (may_move or has_victims or (preemption and preemption.rescan))
        self._looked_at = site.now

    def check_counts(self, scheduler: Any, profile: Profile, starts: dict[int, Any], claims: Claims) -> None:
        site = self._site
        if preemption := scheduler.preemption:
            self._compare(
                "once the victims have gone", preemption._graph.free, site.load(but=claims.victims())
            )
            expect("preemption", "the ranks that are kept", int(preemption.claimed), claims.claimed())
            if preemption.claims:
                self._compare_pools("beside the claims", preemption._unclaimed.pools, claims.load_after())
            candidates = [each for each in site.holdings.values() if each.preemptible_at is not None]
            candidates.sort(key=lambda each: (each.priority, -each.resources.starttime, each.grant))
            found = [grant for _, _, grant in preemption._candidates]
            expect(
                "preemption", "the grants that may be preempted", found, [each.grant for each in candidates]
            )
        if site.is_simple:
            return
        self._compare("now", scheduler._graph.free, profile.now)
        if site.up == (1 << len(site.nodes)) - 1:
            cores = sum(node.cores - profile.now.get((node.rank, "cores"), 0) for node in site.nodes)
            expect("I1", "the cores that are free in all", scheduler._graph.free.ncores, cores)
        self._check_ids(scheduler._graph)
        if starts and starts is scheduler._scan.plan.starts:
            for time, free in zip(scheduler._scan.plan.times, scheduler._scan.plan.at_starts, strict=True):
                self._compare(f"at {time}", free, profile.peak(time, time), is_short=time == NEVER)
        elif (saved := scheduler._calendar.checkpoint) and scheduler._calendar.next_due > site.now:
            gone = [grant for due, grant, _ in scheduler._calendar.releases if (due, grant) < saved.at]
            load = site.load(but=[job for job, each in site.holdings.items() if each.grant in gone])
            self._compare(f"at the checkpoint {saved.at}", saved.free, load)

    def _compare(self, when: str, free: Any, load: Load, is_short: bool = False) -> None:
        """With `is_short`, jobs may be waiting for more than there is."""
        self._compare_pools(when, free.pools, load)
        for rank in ids(self._site.up):
            node = self._site.nodes[rank]
            due = [node.cores - load.get((rank, "cores"), 0), node.memory - load.get((rank, "memory"), 0)]
            found = [free.cores.of(rank), free.memory.of(rank)]
            if free.gpu_usage:
                due += [WHOLE - load.get((rank, gpu), 0) for gpu in node.gpus]
                found += [WHOLE - free.gpu_usage.held[gpu].of(rank) for gpu in node.gpus]
            else:
                due.append(len(node.gpus) - load.get((rank, "GPUs"), 0))
                found.append(free.gpus.of(rank))
            if is_short:
                due, found = ([max(part, 0) * (each[0] > 0) for part in each] for each in (due, found))
            if found != due:
                expect("I1", f"the cores, memory and GPUs that are free on rank {rank} {when}", found, due)

    def _compare_pools(self, when: str, usage: Any, load: Load) -> None:
        for name, pool in self._site.pools.items():
            if pool.total is not None:
                found, due = [usage._held.get(name, 0)], [load.get((INSTANCE, name), 0)]
            else:
                held, ranks = usage._held_on_nodes.get(name), ids(self._site.up)
                found = [held.of(rank) if held else 0 for rank in ranks]
                due = [load.get((rank, name), 0) for rank in ranks]
            if found != due:
                expect("I1", f"the units of {name} that are held {when}", found, due)

    def _check_ids(self, graph: Any) -> None:
        site = self._site
        free = {
            rank: ((1 << site.nodes[rank].cores) - 1, mask(site.nodes[rank].gpus)) for rank in ids(site.up)
        }
        for holding in site.holdings.values():
            for ranks, cores, gpus, _ in holding.resources.groups:
                for rank in free.keys() & ids(ranks):
                    free[rank] = free[rank][0] & ~cores, free[rank][1] & ~gpus
        for rank, due in free.items():
            if due[0]:
                found = graph._free_cores[rank], graph._free_gpus[rank]
                expect("I1", f"the masks of the free cores and GPUs of rank {rank}", found, due)
        for slot, counts in graph._unsplit.items():
            placing = Placing(site, Shape(0, 1, *slot))
            for count, ranks in counts.items():
                for rank in ids(site.up & int(ranks & ~graph._stale[slot])):
                    if free[rank][0]:
                        due_count = placing.within_sockets(site.nodes[rank])
                        expect("resources", f"the {slot} within the sockets of rank {rank}", count, due_count)

"""What happens round a scheduler."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import inf
from pathlib import Path
from random import Random
from typing import Any, ClassVar

from msgspec.structs import replace

from fluxlite.broker.virtual import EPOCH
from fluxlite.errors import Error
from fluxlite.formats.jobspec import Shape
from fluxlite.formats.rank_mask import Ranks
from fluxlite.messages import sched
from fluxlite.messages.reservations import Reservation, ReservationsChanged
from fluxlite.messages.resource import Pool, ResourcesChanged
from fluxlite.messages.sched import Alloc, Holding, Terms
from fluxlite.sim.trials.scheduler import drawing, neighbours
from fluxlite.sim.trials.scheduler.refusals import pool_refusal, refusal
from fluxlite.sim.trials.scheduler.site import FAST, GIB, Bounds, Match, Policy, Site, ids, mask
from fluxlite.sim.trials.scheduler.watch import Watch
from fluxlite.sim.trials.trial import Broken, Note, Trial, expect, move

SOON_S = 0.01  # The scheduler has come to rest when it has no timer within this time.
TROUBLES = "drained (fan)", "drained", "offline", "not ready"
LIMITS_S = 2, 3, 5, 5, 8, 13, 20, 40, 60, 3600, 86400
BAD_MATCHES = {  # And some words of each one's refusal.
    "policy=middle": "cannot have 'policy=middle'",
    "policy=low high": "cannot have 'high'",
    "/no/such=policy.py": "FileNotFoundError",
    "frist": "did you mean",
    "zzz": "there are first,",
    str(Path(__file__).with_name("__init__.py")): "and has 0",
}
NEEDS = {
    "preemption": ("end_victim", "change_terms", "submit_preemptor", "submit_and_forecast"),
    "reservations": ("reserve", "submit_in_reservation"),
    "pools": ("set_pool",),
    "GPUs": ("lose_or_find_gpu",),
}


class SchedulerTrial(Trial):
    """`kinds.py` has the subclasses that run, each of which leans on a part of the scheduler."""

    shares: ClassVar[dict[str, float]]  # Of the trials that have each trait.
    leans: ClassVar[dict[str, float]]  # Factors for the weights of moves.
    most_waiting: ClassVar[int]
    curiosity: ClassVar[float]  # The chance that someone asks why jobs wait, after a move.

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        super().__init__(random, note, at_exit)
        self.traits = traits = {name for name, share in self.shares.items() if self.chance(share)}
        if "pool jobs" in traits:
            traits.add("pools")
        if "GPU jobs" in traits:
            traits |= {"GPUs", "GPU parts"}
        for name, factor in self.leans.items():
            self.weights[name] *= factor
        for trait in NEEDS.keys() - traits:
            self.weights.update(dict.fromkeys(NEEDS[trait], 0))
        self.site = site = Site(drawing.nodes(random, traits), EPOCH, self._draw_bounds())
        self.ranks = range(len(site.whole))
        self.queues = ["batch", "debug"] if "queues" in traits else [""]
        self.requests: dict[int, Alloc] = {}  # The last of every job.
        self.troubles = {rank: "offline" for rank in self.ranks if self.chance(0.06)}
        self.missing: dict[int, int] = {}  # A GPU, by rank.
        self.pools: dict[str, Pool] = {}
        site.unknown, site.fast = mask(self.troubles), random.getrandbits(len(self.ranks))
        if site.fast in (0, mask(self.ranks)) and self.chance(0.8):
            site.fast ^= 1
        site.may_preempt = "preemption" in traits
        racks = [random.choice("aab ") for _ in self.ranks] if self.chance(0.6) else []
        site.racks = {name: mask(r for r in self.ranks if racks[r] == name) for name in "ab" if name in racks}
        for name in ("disk", "seats") if "pools" in traits else ():
            self.pools[name] = drawing.pool(random, name, self.ranks)
        self.watch = Watch(site, note)
        self.broker = self.watch.broker
        self.resources: Any = None
        self._load_resources()
        if "crowd" in traits:
            self._crowd()
        self._load_scheduler("sched-simple" in traits)
        if note:
            note(f"{sorted(traits)} {site}")
        if "reservations" in traits:
            self.reserve()
        for _ in range(random.choice([1, 2] if "crowd" in traits else [0, 3, 5])):
            if site.may_preempt and self.chance(0.7):
                self.submit_preemptor()
            else:
                self.submit()
        self._settle()

    def _crowd(self) -> None:
        """Jobs that an earlier scheduler has started."""
        site, choice = self.site, self.random.choice
        preemptible = choice([0.5, 0.8, 1]) * site.may_preempt
        for job, resources in enumerate(drawing.running_jobs(self.random, site, self.traits), 1):
            limit, start = self._limit(), site.now - choice([0, 1, 2, 5])
            holding = Holding(job, job, resources, self.queues[0])
            request = Alloc(job, choice([4, 4, 8, 16]), holding.queue, Shape(0, 1, resources.ncores), limit)
            if self.chance(preemptible):
                holding.priority, holding.preemptible_at = request.priority, start + choice([0, 0, 0, 4])
                request = replace(request, terms=Terms(preemptible_after=0))
            self.requests[job] = request
            self.watch.hold(holding, resources.timed(start, limit and site.now + limit))

    def _draw_bounds(self) -> Bounds:
        def bound(constant: str, usual: int, small: int, chance: float) -> int:
            if not self.chance(chance):
                return usual
            self.shrink(constant, small)
            return small

        many = 1000
        bound("plugins.sched_common.graph.REMEMBERED_SLOTS", many, 2, 0.3)
        bound("plugins.sched_fluxion.planner._FEW_RELEASES", many, 1, 0.7)
        for name, small in drawing.USUAL_DEPTHS.items():
            self.shrink(f"plugins.sched_fluxion.queue_policy.{name}", small)
        bound("broker.slices.SLICE_COST", many, 60, "hurry" in self.traits)
        return Bounds(
            jobs_at_once=bound("plugins.sched_common.scheduler.JOBS_AT_ONCE", many, 2, 0.3),
            page_keys=bound("plugins.sched_common.backlog._PAGE_KEYS", many, 3, 0.4),
            few=bound("plugins.sched_common.victims.FEW", 8, 2, 0.4),
            batch=bound("plugins.sched_common.victims.BATCH", 64, 2, 0.25),
            claims=bound("plugins.sched_common.preemption.MOST_CLAIMS", 128, 2, 0.2),
            contenders=bound("plugins.sched_fluxion.scheduler.MOST_CONTENDERS", 64, 2, 0.2),
            forecast=bound("plugins.sched_fluxion.scheduler.FORECAST_JOBS", 32, 3, 0.7),
            planned_aside=8,
            horizon_s=bound("plugins.sched_fluxion.scheduler.ASIDE_HORIZON_S", 86400, 8, 0.5),
        )

    def play(self) -> None:
        for _ in range(self.random.choice([1, 1, 1, 2, 3])):
            self.act()
        self._settle()

    def _settle(self) -> None:
        site, broker, watch = self.site, self.broker, self.watch
        broker.turn()
        while broker.slices:
            if self.chance(0.1):  # The next moves come in the middle of this work.
                watch.is_hurried = True
                return
            if site.may_preempt and self.resources:
                self._interfere()
            broker.turn()
        while broker.timers.next_due <= broker.runtime.clock + SOON_S:
            broker.advance(max(broker.timers.next_due - broker.runtime.clock, 0))
        watch.is_hurried = False
        watch.check_at_rest(thoroughly=self.chance(0.3))
        if 0 < len(site.waiting) < site.bounds.jobs_at_once:
            self._perhaps_ask()

    def _perhaps_ask(self) -> None:
        """Most often about a job that has room, since something unusual must keep it waiting."""
        site, line = self.site, self.site.line()
        if not self.chance(2 * self.curiosity):
            return
        load = site.load()
        with_room = [each for each in line if site.room(each.shape, site.usable(each), load)]
        if with_room or self.chance(0.35):
            asked = {each.job: each for each in [*with_room[-1:], self.random.choice(line), line[-1]]}
            self.watch.ask(list(asked.values()), for_estimates=self.chance(0.6))

    def _interfere(self) -> None:
        """With a search for victims that is likely to succeed, or with the naming of those."""
        site, claims, choice = self.site, self.watch.claims, self.random.choice
        first = next((each for each in site.line() if each.job not in claims.claims), None)
        if claims.unnamed and self.chance(0.4):  # Ids of grants may be used again.
            self.watch.is_hurried = True
            self._restart_job_manager()
        elif first and not self.watch.is_hurried and self.chance(0.4) and claims.has_prospects(first):
            self.watch.is_hurried = True
            upsets: list[Callable[[], None]] = [
                self._shield,
                self.drain_or_undrain,
                self.end_job,
                self._restart_job_manager,
                partial(self._send, replace(first, priority=choice([4, 8, 8]))),
                partial(self._send, replace(first, job=len(self.requests) + 1, priority=24)),
            ]
            choice(upsets)()

    def _shield(self) -> None:
        for holding in self.site.holdings.values():
            if holding.preemptible_at is not None and not holding.preemptor and self.chance(0.5):
                self._set_terms(holding, None)

    # Jobs

    def _send(self, request: Alloc) -> None:
        self.site.waiting[request.job] = self.requests[request.job] = request
        self.watch.order.earlier.pop(request.job, None)
        self.broker.post(request)

    def _limit(self) -> float:
        if "no limits" in self.traits and self.chance(0.35):
            return 0
        return self.random.choice(LIMITS_S[: self.random.choice([6, 8, None])])

    def _ask_if_feasible(self, shape: Shape, queue: str) -> str:
        due = refusal(self.site, shape, queue) or pool_refusal(self.site, shape, queue)
        if (found := self.broker.ask(sched.Feasible(shape, queue))) != due:
            expect("resources", f"the refusal of {shape}", found, due)
        return due

    def _draw_job(self) -> tuple[Shape, str]:
        """Most often one that is not refused."""
        site = self.site
        for _ in range(3):
            shape, queue = drawing.shape(self.random, self.traits), self.random.choice(self.queues)
            if site.is_possible(Alloc(0, 0, queue, shape, 0)) and self.chance(0.75):
                break
            if not self._ask_if_feasible(shape, queue):
                break
        return shape, queue

    def _draw_terms(self, has_room: bool) -> tuple[Terms, int]:
        """And a priority. Jobs that may be preempted fill the nodes, and later ones outrank them."""
        choice, holders = self.random.choice, list(self.site.holdings)
        if self.chance(0.8 if has_room else 0.15):
            return Terms(preemptible_after=choice([0, 0, 0, 3])), choice([4, 4, 8, 16])
        if self.chance(0.2):  # It has been preempted before.
            by = tuple(self.random.sample(holders, len(holders) // 2))
            return Terms(preempted_by=by, preempted_at=choice([None, None, 8])), choice([16, 20])
        return sched.NO_TERMS, choice([8, 12, 16, 16, 20])

    @move(26)
    def submit(self) -> None:
        site, random = self.site, self.random
        shape, queue = self._draw_job()
        terms, priority = sched.NO_TERMS, random.choice([16, 16, 16, 12, 20])
        if site.may_preempt:
            terms, priority = self._draw_terms(has_room=bool(site.room(shape, site.up, site.load())))
        if len(site.waiting) >= self.most_waiting:
            self.cancel()
        for _ in range(random.choice([1, 1, 2, 3, 8 if shape.ncores == 1 else 1])):
            if len(site.waiting) < self.most_waiting + 2 * (shape.ncores == 1):
                self._send(Alloc(len(self.requests) + 1, priority, queue, shape, self._limit(), terms))

    @move(8)
    def submit_what_fits(self) -> None:
        """Either a run of like jobs, or one that would end just by a planned start, or just after it."""
        site, load, choice = self.site, self.site.load(), self.random.choice
        shapes = (drawing.shape(self.random, self.traits) for _ in range(4))
        fitting = (shape for shape in shapes if site.room(shape, site.up, load))
        shape, queue = next(fitting, Shape(0, 1, 1)), choice(self.queues)
        ends = [each.resources.expiration - site.now for each in site.holdings.values()]
        starts = [each.start - site.now for each in self.watch.order.starts.values()]
        spans = [span for span in starts or ends if 0 < span < 100]
        for _ in range(min(1 if site.waiting else 3, self.most_waiting + 1 - len(site.waiting))):
            limit = choice(spans) + choice([0, 1, 1]) if spans else self._limit()
            self._send(Alloc(len(self.requests) + 1, choice([12, 16]), queue, shape, limit))

    @move(4)
    def submit_and_ask(self) -> None:
        """Before the scheduler has had a pass."""
        site, shape = self.site, Shape(0, 1, 1)
        if not (site.waiting or site.reservations or self.broker.busy) and site.up == mask(self.ranks):
            request = Alloc(len(self.requests) + 1, 16, self.queues[0], shape, self._limit())
            if site.room(shape, site.usable(request), site.load()):
                self._send(request)
                self.broker.step()
                expect(
                    "shown", "`why`", self.broker.ask(sched.WhyWaiting(request.job)), "It is about to start."
                )

    @move(14)
    def submit_preemptor(self) -> None:
        """One that has no room, and would have it without the jobs that it outranks."""
        site, load, choice = self.site, self.site.load(), self.random.choice
        for _ in range(4 if len(site.waiting) <= self.most_waiting else 0):
            shape, queue = drawing.shape(self.random, self.traits), choice(self.queues)
            request = Alloc(len(self.requests) + 1, choice([12, 20]), queue, shape, self._limit())
            if not site.room(shape, site.up, load) and self.watch.claims.has_prospects(request):
                self._send(request)
                return

    @move(6)
    def submit_and_forecast(self) -> None:
        """The scan that answers passes the new job, which must get its chance to preempt all the same."""
        is_calm = not (self.broker.busy or self.watch.is_hurried or self.watch.claims.claims)
        if is_calm and len(self.site.waiting) < self.most_waiting:
            shape = Shape(0, self.random.choice([1, 2]), 1)
            self._send(Alloc(len(self.requests) + 1, 20, self.queues[0], shape, self._limit()))
            self.broker.step()
            self.watch.ask_early()

    @move(3)
    def submit_in_reservation(self) -> None:
        site = self.site
        for each in site.reservations[:1]:
            if each.start <= site.now and len(site.waiting) < self.most_waiting:
                ranks = json.dumps({"ranks": list(map(str, ids(each.ranks)))})
                shape = replace(drawing.shape(self.random, self.traits), constraint=ranks)
                terms, limit = Terms(each.name, ends_by=each.end), self._limit() or each.end - site.now
                if self.chance(0.3):  # A like job from outside goes first.
                    self._send(Alloc(len(self.requests) + 1, 16, self.queues[0], shape, limit))
                self._send(Alloc(len(self.requests) + 1, 16, self.queues[0], shape, limit, terms))

    def _withdraw(self, job: int) -> None:
        del self.site.waiting[job]
        self.broker.post(sched.Withdraw(job))

    @move(4)
    def cancel(self) -> None:
        if self.site.waiting:
            self._withdraw(self.random.choice([*self.site.waiting, self.site.line()[0].job]))

    @move(4)
    def update(self) -> None:
        if self.site.waiting:
            claimants = [each for job, each in self.site.waiting.items() if job in self.watch.claims.claims]
            request = self.random.choice([*self.site.waiting.values(), *claimants * 3])
            if self.chance(0.25) and not request.terms.reservation:
                shape, queue = self._draw_job()
                self._send(replace(request, shape=shape, queue=queue))
            elif self.chance(0.5):
                self._send(replace(request, priority=self.random.choice([4, 16, 24])))
            else:
                self._send(replace(request, duration=self._limit() or 7))

    def _free(self, job: int, ranks: int | None = None) -> None:
        site, holding = self.site, self.site.holdings[job]
        if int(holding.resources.ranks) & (ranks or -1) & self._out_of_sync():
            self.watch.books.nodes_changed()
            self.watch.order.steady.clear()
        self.broker.post(sched.Free(holding.grant, None if ranks is None else Ranks(ranks)))
        if ranks is not None and int(holding.resources.ranks) & ~ranks:
            self.watch.hold(holding, holding.resources.only(Ranks(~ranks)))
        else:
            del site.holdings[job], site.loads[job]
            request = self.requests[job]
            has_place = len(site.waiting) < self.most_waiting - 1
            if holding.preemptor and has_place and not request.terms.reservation and self.chance(0.5):
                at, raised = self.random.choice([None, holding.priority]), self.random.choice([0, 20])
                terms = replace(request.terms, preempted_by=(holding.preemptor,), preempted_at=at)
                self._send(replace(request, terms=terms, priority=request.priority + raised))
        if site.up != self._up():
            self._resources_changed(is_told=site.is_simple)

    @move(14)
    def end_job(self) -> None:
        if jobs := list(self.site.holdings):
            self._free(self.random.choice(jobs), self.random.getrandbits(5) if self.chance(0.2) else None)

    @move(8)
    def end_victim(self) -> None:
        if victims := self.watch.claims.victims():
            self._free(self.random.choice(victims), self.random.getrandbits(5) if self.chance(0.2) else None)

    @move(2)
    def change_limit(self) -> None:
        if holdings := list(self.site.holdings.values()):
            holding, limit = self.random.choice(holdings), self._limit()
            start = holding.resources.starttime
            self.watch.hold(holding, holding.resources.timed(start, limit and start + limit))
            self.broker.post(sched.Reestimate(holding.grant, limit and start + limit))

    @move(4)
    def change_terms(self) -> None:
        holdings = [each for each in self.site.holdings.values() if not each.preemptor]
        if holdings:
            holding = self.random.choice(holdings)
            at = self.random.choice(
                [EPOCH if holding.preemptible_at is None else None] * 2 + [self.site.now + 2]
            )
            self._set_terms(holding, at)

    def _set_terms(self, holding: Holding, at: float | None) -> None:
        if at != holding.preemptible_at:
            holding.priority, holding.preemptible_at = self.requests[holding.job].priority, at
            self.watch.books.has_news = True
        self.broker.post(sched.Preemptible(holding.grant, holding.priority, at))

    # Time

    def _pass_until(self, time: float) -> None:
        """Timers that are due just then have yet to fire."""
        site, broker = self.site, self.broker
        broker.turn()
        while True:
            ends = [each.end for each in site.reservations]
            site.now = broker.runtime.clock = max(min(time, broker.timers.next_due, *ends), site.now)
            self.watch.is_hurried |= bool(broker.slices)
            if site.now in ends:
                self._set_reservations([each for each in site.reservations if each.end > site.now])
            if site.now >= time:
                return
            broker.turn()

    @move(10)
    def wait(self) -> None:
        self._pass_until(int(self.site.now) + self.random.choice([1, 1, 2, 4, 9]))

    @move(8)
    def end_at_limit(self) -> None:
        site = self.site
        ends = [(each.resources.expiration or inf, job) for job, each in site.holdings.items()]
        if ends and (first := min(ends))[0] < site.now + 20:
            self._pass_until(first[0])
            self._free(first[1])

    # The site

    def _out_of_sync(self) -> int:
        site, load = self.site, self.site.load()
        return mask(
            node.rank
            for node in site.nodes
            if load.get((node.rank, self.missing.get(node.rank, -1)))
            or load.get((node.rank, "memory"), 0) > node.memory
        )

    def _up(self) -> int:
        return mask(self.ranks) & ~mask(self.troubles) & ~self._out_of_sync() if self.resources else 0

    def _resources_changed(self, is_told: bool = True) -> None:
        """sched-fluxion must notice for itself that a node has less than is held there."""
        site, missing = self.site, self.missing if self.resources else {}
        before, site.nodes = (
            site.nodes,
            [
                node._replace(
                    gpus={id: kind for id, kind in node.gpus.items() if id != missing.get(node.rank)}
                )
                for node in site.whole
            ],
        )
        site.up, site.troubles, site.pools = self._up(), None, {}
        if self.resources:
            site.pools = self.pools
            site.troubles = {
                each: mask(r for r in self.troubles if self.troubles[r] == each) for each in TROUBLES
            }
            if site.is_simple:
                site.troubles["unwell"] = self._out_of_sync() & ~mask(self.troubles)
            self.resources.renew()
        site.changed()
        if site.nodes != before or not is_told:
            self.watch.books.nodes_changed()
        self.watch.order.steady.clear()
        if is_told:
            self.broker.post(ResourcesChanged())

    @move(4)
    def drain_or_undrain(self) -> None:
        claimed = ids(self.watch.claims.claimed())
        rank = self.random.choice([*self.ranks, *claimed, *self.troubles, *self.troubles])
        if self.troubles.pop(rank, None) is None:
            self.troubles[rank] = self.random.choice(TROUBLES)
        if self.site.unknown >> rank & 1:
            self.site.unknown ^= 1 << rank
            self.watch.books.nodes_changed()
        self._resources_changed()

    @move(0.5)
    def break_or_mend_all(self) -> None:
        known = [rank for rank in self.ranks if not self.site.unknown >> rank & 1]
        if self.troubles.keys() & known:
            self.troubles = dict.fromkeys(ids(self.site.unknown), "offline")
        else:
            self.troubles |= zip(known, TROUBLES, strict=False)
        self._resources_changed()

    @move(1.5)
    def lose_or_find_gpu(self) -> None:
        held = [rank for rank, part in self.site.load() if part == "GPUs"]
        node = self.site.whole[self.random.choice([*self.ranks, *held, *[*self.missing] * 4])]
        if node.gpus and not self.site.unknown >> node.rank & 1:
            if self.missing.pop(node.rank, None) is None:
                self.missing[node.rank] = self.random.choice(list(node.gpus))
            self._resources_changed()

    @move(1)
    def change_node(self) -> None:
        site, rank = self.site, self.random.choice(self.ranks)
        if self.chance(0.5):
            site.fast ^= 1 << rank
            self.watch.books.nodes_changed()
        else:
            site.whole[rank] = site.whole[rank]._replace(memory=self.random.choice([2, 4, 8]) * GIB)
        self._resources_changed()
        self._ask_if_feasible(Shape(2, 2, 1, constraint=FAST), self.queues[0])  # Before it has heard.

    @move(2)
    def set_pool(self) -> None:
        name = self.random.choice(["disk", "seats"])
        self.pools[name] = drawing.pool(self.random, name, self.ranks)
        if self.chance(0.25):
            del self.pools[name]
        self._resources_changed()

    def _set_reservations(self, reservations: list[Reservation]) -> None:
        site = self.site
        site.reservations = sorted(reservations, key=lambda each: each.start)
        for request in site.line():
            if request.terms.reservation not in ("", *(each.name for each in reservations)):
                self._withdraw(request.job)
        self.broker.post(ReservationsChanged(tuple(site.reservations)))

    @move(7)
    def reserve(self) -> None:
        site, random = self.site, self.random
        start, ranks = (
            int(site.now) + random.choice([0, 2, 5, 9, 12]),
            random.randrange(1, 1 << len(self.ranks)),
        )
        length_s = random.choice([3, 6, 12, 15, random.choice(LIMITS_S[-3:])])
        new = Reservation(f"r{random.getrandbits(16)}", start, start + length_s, Ranks(ranks))
        kept = [each for each in site.reservations[-3:] if not each.overlaps(new.ranks, new.start, new.end)]
        self._set_reservations([*kept, new] if self.chance(0.85) else kept[1:])

    # Modules

    def _load_resources(self) -> None:
        self.broker.load("resource", partial(neighbours.Resources, site=self.site))
        self.resources = self.broker.modules["resource"].module
        self._resources_changed(is_told=False)

    def _load_scheduler(self, is_simple: bool) -> None:
        self.site.is_simple = is_simple
        self._configure()
        self._resources_changed(is_told=False)
        self.watch.load("sched")

    def _configure(self) -> None:
        site = self.site
        self.document = drawing.configuration(self.random, site, self.queues, self.traits)
        if site.is_simple:
            site.match, site.policies = Match("fill"), dict.fromkeys(self.queues, Policy("fcfs", 1, 0))
        if self.note:
            self.note(str(self.document))
        site.changed()
        self.watch.order.earlier.clear()
        self.watch.books.outdate("catalog")
        self.broker.configure(drawing.parsed(self.document))

    @move(1.5)
    def configure(self) -> None:
        self._configure()

    @move(0.6)
    def misconfigure(self) -> None:
        bad = [
            ({"sched-fluxion-resource": {"match-policy": name}}, BAD_MATCHES[name]) for name in BAD_MATCHES
        ]
        bad.append(({"sched-fluxion-qmanager": {"queue-policy-per-queue": "debugs:fcfs"}}, "not defined"))
        wrong, words = self.random.choice(bad)
        if not self.site.is_simple:
            self.watch.order.steady.clear()
            self.watch.books.outdate("catalog")
            try:
                self.broker.configure(drawing.parsed(self.document | wrong))
            except Error as error:
                expect("shown", f"the refusal {error} says {words!r}", words in str(error), True)
                return
            raise Broken("lasting", f"the configuration {wrong} was taken")

    def _restart_job_manager(self) -> None:
        self.broker.remove("job-manager")
        while self.broker.step():
            pass
        for job in list(self.site.waiting)[:1]:
            expect("tidy", "`why` with no job manager", self.broker.ask(sched.WhyWaiting(job)), "")
        self.watch.load("job-manager")

    @move(2)
    def restart(self) -> None:
        """Neither scheduler stores anything, so a new one must go on as the old one would."""
        broker = self.broker
        broker.turn()
        self.watch.is_hurried = True
        name = self.random.choice(["sched", "sched", "job-manager", "job-manager", "resource"])
        if name == "sched":
            broker.remove(name)
            self._load_scheduler(self.chance(0.7 if "sched-simple" in self.traits else 0.15))
        elif name == "job-manager":
            self._restart_job_manager()
        else:
            broker.remove(name)
            self.resources = None
            self._resources_changed(is_told=False)
            self._settle()
            self._load_resources()

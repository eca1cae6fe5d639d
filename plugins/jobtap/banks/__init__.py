"""banks: who may use which bank, its limits and budgets, and fair share. `[banks]` loads it."""

from collections.abc import Iterator
from contextlib import suppress

from fluxlite.jobtap import Handle, Job, Plugin, Reject, Request, ResourceSet, on
from fluxlite.notation import nearest, quoted
from fluxlite.plugins.jobtap.banks import report
from fluxlite.plugins.jobtap.banks.budgets import HOUR_S
from fluxlite.plugins.jobtap.banks.ledger import Ledger
from fluxlite.plugins.jobtap.banks.members import FRESH_S, Members, user_name
from fluxlite.plugins.jobtap.banks.shortlist import SHORT_QUEUE, Line, Place, Shortlist
from fluxlite.plugins.jobtap.banks.tree import Account, Tree
from fluxlite.plugins.jobtap.quotas import Quotas

RECOUNT_S = 30.0  # How often the jobs that run without a time limit, or past it, are set against budgets.


class Banks(Plugin):
    digest: str = ""  # Of the tables, so that a change to them loads the plugin again.

    def __init__(self) -> None:
        banks = self.instance.config.banks
        if not banks:
            raise Reject("the configuration has no [banks.NAME]")
        self.members = Members(self.instance)
        self.tree = Tree(self.instance, self.members)
        self.ledger = Ledger(self.instance, self.tree)
        self.quotas = Quotas(self.instance)
        self.shortlist = Shortlist(self.instance, self.ledger, self.quotas)
        self.places, self.listed = self.shortlist.places, self.shortlist.listed
        self.allowed: dict[tuple[int, str, str], Line] = {}  # By user, bank and queue, for a moment.
        self.barred: dict[int, str] = {}  # Jobs that the configuration has changed under, and how.
        self.is_introduced = False
        self.is_rechecking = False
        self.renewal: Handle | None = None
        self.renews_at = 0.0
        self.is_recounting = False
        if any(bank.budget or bank.per_user.budget for bank in banks.values()):
            self.renew_budgets()

    # Who may submit

    @on("bank.default")
    def default(self, userid: int) -> str | None:
        return next(iter(self.members.banks_of(userid)), None)

    @on("job.update.attributes.system.bank")
    def allow_move(self, job: Job, value: object) -> None:
        """`check` follows."""

    @on("job.validate")
    def check(self, job: Job) -> None:
        before = None
        if (is_update := job.state != "NEW") and (before := self.places.get(job.id)) is None and not job.bank:
            return
        line = self.allowed.get(key := (job.userid, job.bank, job.queue)) or self.allow(*key)
        if (scope := line.account.scope) is not None:
            scope.require_possible(scope.need(job, None))
        for active in line.account.active:
            if active.count >= active.most and not (before and active in before.line.account.active):
                raise Reject(f"{active.holder}'s limit of {active.most} active jobs has been reached")
        if not is_update:
            self.enter(job.id, line)
            if not self.is_introduced:  # Every job from now on comes this way.
                self.is_introduced = True
                self.instance.listen(False, self.introduce)

    def allow(self, userid: int, name: str, queue: str) -> Line:
        """Raises unless the user and the queue are allowed in the bank."""
        own = self.members.banks_of(userid)
        if name not in own or (account := self.tree.account(userid, name)) is None:
            user = f"user {user_name(userid)}"
            has = f"has {', '.join(own)}" if own else "has no bank: the instance's owner can give one"
            if name in self.tree.banks:
                raise Reject(f"{user} is not in bank {name}, and {has}")
            if name:
                raise Reject(f"there is no bank {quoted(name)}{nearest(name, own)}; {user} {has}")
            raise Reject(f"the job needs a bank; {user} {has}")
        queues = account.bank.queues
        if queues is not None and queue not in queues:
            raise Reject(f"bank {name} may not use queue {queue}, and has {', '.join(queues) or 'none'}")
        if not self.allowed:
            self.instance.call_later(1, self.allowed.clear)
        line = self.allowed[userid, name, queue] = self.shortlist.line(account, queue)
        return line

    # Jobs come and go. Each call costs every job, so one has its place from `check` until its attempt ends.

    def enter(self, id: int, line: Line | None) -> None:
        self.places[id] = None if line is None else Place(line)
        if line is not None:
            for active in line.account.active:
                active.count += 1

    @on("job.new")
    def introduce(self, job: Job) -> None:
        self.arrive(job)

    @on("job.event.retry", "job.event.requeue")
    def arrive(self, job: Job) -> None:
        id, held = job.id, job.held
        if id in self.places or (held is None and job.state in ("CLEANUP", "INACTIVE")):
            return
        self.enter(id, line := self.line_of_older(job))
        if line is not None and held is not None:
            self.ledger.begin(id, line.account, held)
            self.count(job, held, line.account)
            self.shortlist.is_ranked = False

    def line_of_older(self, job: Job) -> Line | None:
        if not job.bank:  # There were no banks when it came.
            return None
        try:
            return self.allowed.get(key := (job.userid, job.bank, job.queue)) or self.allow(*key)
        except Reject as objection:
            self.barred[job.id] = str(objection)
        if not self.is_rechecking:
            self.is_rechecking = True
            self.instance.call_later(FRESH_S, self.instance.in_slices, self.recheck())
        account = self.tree.account(job.userid, job.bank)
        return None if account is None else self.shortlist.line(account, job.queue)

    def recheck(self) -> Iterator[None]:
        """A user may come back to a group, or a directory that was down may answer again."""
        for id in list(self.barred):
            job = self.instance.job(id) if id in self.barred and self.places[id] else None
            if job is not None and job.bank in self.members.banks_of(job.userid):
                with suppress(Reject):
                    self.allow(job.userid, job.bank, job.queue)
                    del self.barred[id]
                    job.reconsider()
            yield
        self.is_rechecking = bool(self.barred)
        if self.barred:
            self.instance.call_later(FRESH_S, self.instance.in_slices, self.recheck())

    @on("job.destroy", "job.event.exception")
    def give_up(self, job: Job) -> None:
        if (
            job.state in ("NEW", "CLEANUP", "INACTIVE")
            and job.held is None
            and job.id not in self.ledger.runs
        ):
            self.leave(job.id)

    def leave(self, id: int) -> None:
        if self.barred:
            self.barred.pop(id, None)
        if (place := self.places.pop(id, None)) is not None:
            account = place.line.account
            for active in account.active:
                active.count -= 1
            if place.is_unlisted or id in self.listed:
                self.shortlist.remove(id, place)
            if account.scope is not None:
                self.quotas.forget(id)

    @on("job.event.jobspec-update")
    def change(self, job: Job) -> None:
        id = job.id
        if id not in self.places:  # It is new, or has ended.
            return
        place = self.places[id]
        if (
            place is None
            or (account := place.line.account).bank.name != job.bank
            or place.line is not self.shortlist.line(account, job.queue)
            or id in self.barred
        ):
            run = self.ledger.runs.pop(id, None)
            if run is not None and run.account.scope is not None:
                self.quotas.release(id, run.account.scope)
                self.quotas.offer(run.account.quotas)
            self.leave(id)
            self.arrive(job)
            job.reprioritize()
        elif (held := job.held) is not None:
            self.count(job, held, account)
        else:
            self.quotas.forget(id)

    # Which job starts

    @on("job.priority.factor.fair-share")
    def fair_share(self, job: Job) -> float:
        place = self.listed.get(id := job.id)
        return self.shortlist.factor(id) if place is None else place.line.factor

    @on("job.admit")
    def admit(self, job: Job, resources: ResourceSet | None) -> bool:
        id = job.id
        if id in self.barred:
            return False
        if (place := self.listed.get(id) or self.places.get(id)) is None:
            return True
        if place.is_unlisted:
            self.shortlist.offer(id, job.priority, place)
        return (scope := place.line.account.scope) is None or self.quotas.admit(job, resources, scope)

    # What jobs hold

    @on("job.event.alloc")
    def start(self, job: Job) -> None:
        place = self.listed.get(id := job.id) or self.places.get(id)
        if place is not None and (given := job.R) is not None:
            account = place.line.account
            self.ledger.begin(id, account, given)
            self.shortlist.remove(id, place, has_started=True)
            if account.scope is not None:
                if given.starttime >= self.renews_at and account.budgets:
                    self.renew_budgets()
                self.quotas.start(job, given, account.scope)
                if account.budgets and not self.is_recounting:
                    self.recount_later()

    @on("job.event.partial-free")
    def free_part(self, job: Job) -> None:
        if (held := job.held) is not None:
            self.charge(job, held)

    @on("job.event.free")
    def free(self, job: Job) -> None:
        self.charge(job, None)
        self.leave(job.id)

    def charge(self, job: Job, kept: ResourceSet | None) -> None:
        if (run := self.ledger.runs.get(id := job.id)) is None:
            return
        account, now = run.account, self.instance.now()
        if account.budgets and now >= self.renews_at:
            self.renew_budgets()
        cores = self.ledger.charge(id, kept, now)
        if kept is not None:
            self.count(job, kept, account)
        elif account.scope is not None:
            self.quotas.release(id, account.scope)
        self.shortlist.freed(cores, account.quotas, now)  # First, so that the room goes by fair share.
        if account.quotas:
            self.quotas.offer(account.quotas)

    def count(self, job: Job, held: ResourceSet, account: Account) -> None:
        if account.scope is not None:
            self.quotas.count(job, held, account.scope)
        if account.budgets and not self.is_recounting:
            self.recount_later()

    def recount_later(self) -> None:
        self.is_recounting = True
        self.instance.call_later(RECOUNT_S, self.instance.in_slices, self.recount(again=True))

    def recount(self, again: bool = False) -> Iterator[None]:
        if again:
            self.is_recounting = False  # The first job that is counted asks for the next round.
        for id in list(self.ledger.runs):
            run = self.ledger.runs.get(id)
            if run and run.account.budgets and (job := self.instance.job(id)) and (held := job.held):
                self.count(job, held, run.account)
            yield

    def renew_budgets(self) -> None:
        """Periods end on the hour."""
        now = self.instance.now()
        self.renews_at = (now // HOUR_S + 1) * HOUR_S
        if self.renewal is not None:
            self.renewal.cancel()
        self.renewal = self.instance.call_later(max(self.renews_at - now, 0.01), self.renew_budgets)
        if ended := [budget for budget in self.tree.budgets() if now >= budget.end]:
            for budget in ended:
                budget.renew(now)
            self.shortlist.freed(SHORT_QUEUE, [*ended], now)
            self.quotas.offer(ended)
            self.instance.in_slices(self.recount())

    # Questions

    @on("job.why")
    def why(self, job: Job) -> str | None:
        if job.state != "SCHED":
            return None
        if objection := self.barred.get(job.id):
            return (
                f"Its bank no longer takes it: {objection}. `fluxlite update {job.f58} bank=NAME` moves it."
            )
        remarks = [self.quotas.why(job)]
        if (place := self.places.get(job.id)) and place.is_unlisted:
            share = place.line.account.factor
            remarks.append(f"Its fair share, {share:.4g}, is added once it nears the front of the queue.")
        return " ".join(filter(None, remarks))

    @on("request.list", guests=True)
    def list_banks(self, request: Request, userid: int | None = None) -> list[report.Row]:
        """Every bank and account, or one user's and the banks above them."""
        if not request.is_owner and userid not in (None, request.userid):
            raise Reject("permission denied: only the instance's owner may see another user's banks")
        userid = userid if request.is_owner else request.userid
        for name in () if userid is None else self.members.banks_of(userid):
            self.tree.account(userid or 0, name)
        self.ledger.rank()
        return report.rows(self.tree, self.members, self.ledger, userid)

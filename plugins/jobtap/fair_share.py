"""fair-share: those who have lately used the least, for their shares, go first.

Each change of a waiting job's priority is an entry in its eventlog, so changes are kept rare. A
user's level depends on nobody else's usage, and on the logarithm of their own: it moves when that
has grown or shrunk by a fifth. The more jobs they have, the less often it may.
"""

import math
from typing import Annotated

from msgspec import Meta

from fluxlite.jobtap import Handle, Job, Plugin, Reject, Seconds, on
from fluxlite.notation import format_duration
from fluxlite.plugins.jobtap.users import by_userid

Shares = Annotated[float, Meta(ge=0.001, le=1e9)]

LEVELS = 1000
LEVELS_PER_DOUBLING = 4
URGENCIES = 32
ENTRIES_PER_S = 100  # The most that one user's changes of level write, over time.


class Account:
    """One user. Usage is in core-seconds, and is exact at the time `at`."""

    def __init__(self, usage: float, at: float) -> None:
        self.usage = usage
        self.at = at
        self.restored_at = at  # What a job has held since then is added when the job is introduced.
        self.rate = 0.0  # Cores in use.
        self.active_jobs = 0
        self.level = 0
        self.level_fixed_until = 0.0


class FairShare(Plugin):
    shares: dict[str, Shares] = {}
    default_shares: Shares = 1.0
    half_life: Seconds = Seconds(7 * 86400)
    gpu_weight: Annotated[float, Meta(ge=0, le=1e6)] = 8.0  # How many cores a GPU counts as.
    interval: Seconds = Seconds(60)  # How often running jobs and decay are looked at.

    def __init__(self) -> None:
        if not (1 <= self.half_life < math.inf and 1 <= self.interval < math.inf):
            raise Reject("half_life and interval must be finite, and at least 1s")
        self.shares_of = by_userid(self.instance, "shares", self.shares)
        self.mean_life_s = self.half_life / math.log(2)
        self.accounts: dict[int, Account] = {}
        self.rates: dict[int, float] = {}  # Of the jobs that hold resources.
        self.timer: Handle | None = None

    def account(self, userid: int) -> Account:
        """Brought up to the present."""
        account = self.accounts.get(userid)
        if account is None:
            saved = self.instance.saved(f"usage.{userid}", tuple[float, float]) or (0.0, 0.0)
            account = self.accounts[userid] = Account(*saved)
        elapsed_s = max(self.instance.now() - account.at, 0)
        account.usage *= math.exp(-elapsed_s / self.mean_life_s)
        account.usage += self.used(account.rate, elapsed_s)
        account.at += elapsed_s
        return account

    def used(self, rate: float, seconds: float) -> float:
        """What is left now of using `rate` cores for the last `seconds`."""
        return -rate * self.mean_life_s * math.expm1(-seconds / self.mean_life_s)

    def rate_of(self, job: Job) -> float:
        held = job.held
        return 0.0 if held is None else held.ncores + self.gpu_weight * held.gpu_amount

    def exact_level(self, userid: int) -> float:
        shares = self.shares_of.get(userid, self.default_shares)
        return LEVELS_PER_DOUBLING * math.log2(1 + self.account(userid).usage * self.default_shares / shares)

    @on("job.new")
    def arrive(self, job: Job) -> None:
        account, held = self.account(job.userid), job.held
        if held is not None:  # What it has used since the account was restored is not in it yet.
            rate = self.rates[job.id] = self.rate_of(job)
            since = max(held.starttime, account.restored_at)
            account.usage += self.used(rate, max(account.at - since, 0))
            account.rate += rate
            self.save(job.userid)  # A load goes in slices, and may have saved the account without this job.
        if held is not None or not account.active_jobs:
            account.level, account.level_fixed_until = round(self.exact_level(job.userid)), 0.0
        account.active_jobs += 1
        if self.timer is None:
            self.timer = self.instance.call_later(self.interval, self.tick)

    @on("job.state.inactive")
    def leave(self, job: Job) -> None:
        self.accounts[job.userid].active_jobs -= 1

    @on("job.event.alloc", "job.event.partial-free", "job.event.free")
    def charge(self, job: Job) -> None:
        account, rate = self.account(job.userid), self.rate_of(job)
        account.rate = max(account.rate + rate - self.rates.pop(job.id, 0.0), 0.0)
        if rate:
            self.rates[job.id] = rate
        self.save(job.userid)
        self.review(job.userid)

    def save(self, userid: int) -> None:
        account = self.accounts[userid]
        self.instance.save(f"usage.{userid}", (account.usage, account.at))

    def tick(self) -> None:
        active = [userid for userid, account in self.accounts.items() if account.active_jobs]
        for userid in active:
            self.review(userid)
        self.timer = self.instance.call_later(self.interval, self.tick) if active else None

    def review(self, userid: int) -> None:
        account, now = self.accounts[userid], self.instance.now()
        # A whole level away, so that usage which hovers between two does not flap.
        if now >= account.level_fixed_until and abs((level := self.exact_level(userid)) - account.level) >= 1:
            account.level, account.level_fixed_until = round(level), now + account.active_jobs / ENTRIES_PER_S
            self.instance.reprioritize(userid)

    @on("job.priority.get")
    def priority(self, job: Job) -> int:
        return (LEVELS - self.accounts[job.userid].level) * URGENCIES + job.urgency

    @on("job.why")
    def why(self, job: Job) -> str | None:
        if job.state != "SCHED" or job.priority != self.priority(job):
            return None
        account = self.account(job.userid)
        ahead = sum(
            1 for other in self.accounts.values() if other.active_jobs and other.level < account.level
        )
        shares = self.shares_of.get(job.userid, self.default_shares)
        order = (
            f"{ahead} other {'user goes' if ahead == 1 else 'users go'} first, having used less per share"
            if ahead
            else "no user with jobs here has used less per share"
        )
        return (
            f"By fair share, {order}: its user's shares are {shares:g}, and usage is"
            f" {account.usage / 3600:,.2f} core-hours, which halves every {format_duration(self.half_life)}."
        )

    @on("plugin.query")
    def query(self) -> dict[str, object]:
        users = {
            str(userid): {
                "shares": self.shares_of.get(userid, self.default_shares),
                "core_hours": self.account(userid).usage / 3600,
                "level": account.level,
            }
            for userid, account in sorted(self.accounts.items())
        }
        return {"users": users}

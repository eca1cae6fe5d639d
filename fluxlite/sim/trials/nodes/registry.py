"""The trials of nodes and of the built-in plugins, which share their seeds."""

from fluxlite.sim.trials.nodes.barriers import BarrierTrial
from fluxlite.sim.trials.nodes.handshakes import FollowerLink, LeaderLinks
from fluxlite.sim.trials.nodes.job_exec import JobExecTrial
from fluxlite.sim.trials.nodes.resource import ResourceTrial
from fluxlite.sim.trials.nodes.tasks import ShellTasks
from fluxlite.sim.trials.nodes.units import ShellUnits
from fluxlite.sim.trials.plugins.alloc_check import AllocCheckTrial
from fluxlite.sim.trials.plugins.dependencies import AfterTrial, BeginTimeTrial, SingletonTrial
from fluxlite.sim.trials.plugins.limits import LimitsTrial
from fluxlite.sim.trials.plugins.notify import NotifyTrial
from fluxlite.sim.trials.plugins.orders import WaitingOrders
from fluxlite.sim.trials.plugins.pacing import PacingTrial
from fluxlite.sim.trials.plugins.perilog import PerilogTrial
from fluxlite.sim.trials.plugins.priorities import FactorsTrial, FairShareTrial
from fluxlite.sim.trials.trial import Trial

NODES: tuple[type[Trial], ...] = (
    BarrierTrial,
    FollowerLink,
    LeaderLinks,
    JobExecTrial,
    ResourceTrial,
    ShellTasks,
    ShellUnits,
    AllocCheckTrial,
    AfterTrial,
    SingletonTrial,
    BeginTimeTrial,
    LimitsTrial,
    PacingTrial,
    NotifyTrial,
    WaitingOrders,
    PerilogTrial,
    FactorsTrial,
    FairShareTrial,
)

"""The trials of the job manager. They take turns, since a seed has time for only one or two."""

from fluxlite.sim.trials.job_manager.amendments import Amendments
from fluxlite.sim.trials.job_manager.attempts import Attempts
from fluxlite.sim.trials.job_manager.dependencies import Dependencies
from fluxlite.sim.trials.job_manager.holds import Gates, Holds
from fluxlite.sim.trials.job_manager.loading import Loading
from fluxlite.sim.trials.job_manager.node_cleanup import NodeCleanup
from fluxlite.sim.trials.job_manager.offers import Offers
from fluxlite.sim.trials.job_manager.places import Places
from fluxlite.sim.trials.job_manager.plugin_calls import PluginCalls
from fluxlite.sim.trials.job_manager.queues import Queues
from fluxlite.sim.trials.job_manager.recoveries import Recoveries
from fluxlite.sim.trials.job_manager.resource_away import ResourceAway
from fluxlite.sim.trials.job_manager.selections import Selections
from fluxlite.sim.trials.job_manager.singletons import SingletonsAndTimes
from fluxlite.sim.trials.job_manager.submissions import Submissions
from fluxlite.sim.trials.job_manager.sweeps import Sweeps
from fluxlite.sim.trials.job_manager.time_limits import TimeLimits
from fluxlite.sim.trials.trial import Trial

JOB_MANAGER: tuple[type[Trial], ...] = (
    Attempts,
    TimeLimits,
    NodeCleanup,
    ResourceAway,
    Offers,
    Places,
    Queues,
    Selections,
    Amendments,
    Submissions,
    PluginCalls,
    Holds,
    Gates,
    Loading,
    Sweeps,
    Dependencies,
    SingletonsAndTimes,
    Recoveries,
)

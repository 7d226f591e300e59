"""The errors that optuna-mn adds to Optuna's."""

from optuna.exceptions import OptunaError, StorageInternalError


class LockstepError(OptunaError):
    """The ranks made different collective calls, or one returned while the others went on."""


class TrialTimeoutError(OptunaError):
    """A trial outlasted ``trial_timeout`` or ``stall_timeout``. The message holds the stacks."""


class WorkerLostError(OptunaError):
    """A process of a `Cluster` died, could not start, or was on a host that stopped answering."""


class RemoteError(OptunaError):
    """Stands in for another rank's exception that could not be pickled or rebuilt."""


class DatabaseOutageError(StorageInternalError):
    """The database stayed away for too long. The message says where running trials are saved."""

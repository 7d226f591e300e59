"""The errors that optuna-mn adds to Optuna's."""

from optuna.exceptions import OptunaError


class LockstepError(OptunaError):
    """The ranks made different collective calls, or one returned while the others went on."""


class TrialTimeoutError(OptunaError):
    """A trial outlasted ``trial_timeout``. The message holds each rank's stack."""


class RemoteError(OptunaError):
    """Stands in for another rank's exception that could not be pickled or rebuilt."""

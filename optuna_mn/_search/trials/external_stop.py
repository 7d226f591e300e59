"""Trials that are ended from outside the job that runs them.

``optuna-mn stop`` stores a trial's end itself. So the trial is never retried, even if its job has
died, and a live job hears of it as it hears of any other end that it has not stored.
"""

from __future__ import annotations

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FAILURE_ATTR, SAVED_ATTR, STOPPED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._outcome import Pruned
from optuna_mn._search.trials.pending import as_ended
from optuna_mn._storage import retries
from optuna_mn._storage.write_behind.backend import Backend
from optuna_mn._storage.write_behind.commands import Claim, End, Write


def stop_trial(backend: Backend, trial: FrozenTrial, who: str) -> None:
    """Raise `UpdateFinishedTrialError` if the trial has finished meanwhile."""
    trial_id = internals.trial_id(trial)
    if trial.state == TrialState.WAITING:
        # Optuna cannot copy a finished trial that has no start.
        backend.claim(Claim(trial_id))
    note = Write(trial_id, "user", STOPPED_ATTR, f"Stopped by {who}, with `optuna-mn stop`.")
    backend.store(trial_id, [note], End(TrialState.PRUNED, as_ended(trial, Pruned(), {}).values))


def stop_note(trial: FrozenTrial | None) -> str | None:
    """The note of a trial that the user has stopped."""
    if trial and trial.state == TrialState.PRUNED and STOPPED_ATTR in trial.user_attrs:
        return str(trial.user_attrs[STOPPED_ATTR])
    return None


def refusal_for(trial: FrozenTrial) -> Exception:
    """What each further call of a trial raises, once it has been ended from outside."""
    if note := stop_note(trial):
        return optuna.TrialPruned(note)
    return UpdateFinishedTrialError(describe_end(trial))


def describe_end(trial: FrozenTrial) -> str:
    """Say who has ended the trial, as far as the storage shows it."""
    if note := stop_note(trial):
        return f"Trial {trial.number} pruned. {note}"
    if retries.has_lapsed(trial):
        who = "by another worker, which saw its heartbeat lapse"
    elif trial.user_attrs.get(FAILURE_ATTR) or SAVED_ATTR in trial.system_attrs:
        who = "by another worker"
    else:
        who = "from outside optuna-mn, as by the dashboard, `optuna tell` or plain Optuna"
    return f"Trial {trial.number} was marked {trial.state.name} {who}. Its own end is not stored."

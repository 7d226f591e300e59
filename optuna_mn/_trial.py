"""The trial that the objective gets on every rank."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, overload

from optuna.distributions import BaseDistribution, CategoricalChoiceType
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import BaseTrial, FrozenTrial, Trial, TrialState

from optuna_mn._comm import Transport, placement_of, transport_for
from optuna_mn._compat.optuna import CONSTRAINTS_KEY
from optuna_mn._lockstep.lockstep import Lockstep
from optuna_mn._lockstep.phases import Running
from optuna_mn._placement import Placement
from optuna_mn._search.trials import trial_calls
from optuna_mn._search.trials.seeds import seed_of
from optuna_mn._storage import client_caches
from optuna_mn._storage.relay import Relay
from optuna_mn._trial_spec import Answer, Answerer, Facts, TrialCall, TrialSpec


class UnavailableError(ValueError, AttributeError):
    """A property that this trial lacks here. ``hasattr`` and ``inspect`` pass over it."""


@dataclasses.dataclass
class TrialContext:
    """What a trial is made of on one rank. The framework adapters read it through `context_of`."""

    spec: TrialSpec
    """Its facts grow with each answer."""
    placement: Placement
    transport: Transport
    lockstep: Lockstep | None
    """None for a trial that `optimize` did not make."""
    comm: Any
    answerer: Answerer | None
    """Only the first rank has one."""
    delegate: BaseTrial | None
    """Optuna's trial, if it lives in this process."""
    study: Any
    leaves_cycles: bool = False
    """An adapter sets this if only the garbage collector can free its objects."""
    has_opened_folder: bool = False

    def ask_first(
        self, label: str, compute: Callable[[], Answer], value: object = None, detail: str = ""
    ) -> Any:
        """Collective: have the first rank `compute` an answer, and return its result on all."""

        def plain() -> tuple[Any, Facts]:
            # Pickling a class costs an import on each side, at every call.
            result, facts = compute()
            return result, facts

        if self.lockstep:
            result, facts = self.lockstep.trial_call(label, plain, value, detail)
        else:
            result, facts = self.transport.check_in.from_first(label, plain)
        for field, added in facts.items():
            self.spec.facts.setdefault(field, {}).update(added)
        return result


def context_of(trial: MultiNodeTrial) -> TrialContext:
    return trial._context


def _share(label: str, trial: BaseTrial | None, comm: Any) -> TrialContext:
    """Collective: give every rank of `comm` a context for rank 0's `trial`."""
    transport = transport_for(comm)
    spec = transport.check_in.from_first(
        label, lambda: trial_calls.spec_of(trial, getattr(trial, "checkpoint_dir", None))
    )
    answerer = None if trial is None else functools.partial(trial_calls.answer, trial)
    study = getattr(trial, "study", None)
    placement = placement_of(transport, transport)
    return TrialContext(spec, placement, transport, None, comm, answerer, trial, study)


class MultiNodeTrial(Trial):
    """An Optuna trial that several ranks run together.

    Every method is collective: all ranks of the trial call it, in the same order. Rank 0 acts,
    with its own arguments, and every rank gets the same answer or the same error. Every property
    is local, so one rank may read it alone. Optuna's helpers that take a trial, such as
    ``upload_artifact``, are for the trial's first rank alone.

    A copy of it is the same trial. A pickle of it loads as a ``FrozenTrial``.

    ``optimize`` makes these. To use ``ask`` and ``tell``, all ranks make one together::

        trial = MultiNodeTrial(study.ask() if study.rank == 0 else None, comm)
    """

    def __init__(self, trial: BaseTrial | None, comm: Any = None) -> None:
        # Optuna's helpers ask for a `Trial`, but none of that class's own state is used here.
        # `optimize` passes a finished context in the trial's place.
        given: object = trial
        self._context = (
            given if isinstance(given, TrialContext) else _share(type(self).__name__, trial, comm)
        )

    def __copy__(self) -> MultiNodeTrial:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> MultiNodeTrial:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Optuna's own record of a trial, which loads without this package or a database."""
        spec = self._context.spec
        constraints = {f"{CONSTRAINTS_KEY}:{k}": v for k, v in self.constraints.items()}
        progress = (spec.number, TrialState.RUNNING, None, spec.datetime_start, None)
        attrs = (self.user_attrs, self._copy_of("system_attrs") | constraints)
        return FrozenTrial, (*progress, self.params, self.distributions, *attrs, {}, spec.trial_id)

    def _answer(self, call: TrialCall) -> Answer:
        assert self._context.answerer is not None
        return self._context.answerer(call)

    def _call(self, label: str, call: TrialCall, value: object = None, detail: str = "") -> Any:
        return self._context.ask_first(label, lambda: self._answer(call), value, detail)

    def _suggest_with(self, method: str, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(f"{method}({name!r})", TrialCall(method, (name, *args), kwargs))

    def _copy_of(self, field: str) -> dict[str, Any]:
        return copy.deepcopy(self._context.spec.facts[field])

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        """Collective: a float between `low` and `high`, the same on every rank."""
        value: float = self._suggest_with("suggest_float", name, low, high, step=step, log=log)
        return value

    def suggest_int(
        self, name: str, low: int, high: int, *, step: int = 1, log: bool = False
    ) -> int:
        """Collective: an integer between `low` and `high`, the same on every rank."""
        value: int = self._suggest_with("suggest_int", name, low, high, step=step, log=log)
        return value

    @overload
    def suggest_categorical(self, name: str, choices: Sequence[None]) -> None: ...
    @overload
    def suggest_categorical(self, name: str, choices: Sequence[bool]) -> bool: ...
    @overload
    def suggest_categorical(self, name: str, choices: Sequence[int]) -> int: ...
    @overload
    def suggest_categorical(self, name: str, choices: Sequence[float]) -> float: ...
    @overload
    def suggest_categorical(self, name: str, choices: Sequence[str]) -> str: ...
    @overload
    def suggest_categorical(
        self, name: str, choices: Sequence[CategoricalChoiceType]
    ) -> CategoricalChoiceType: ...
    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """Collective: one of `choices`, the same on every rank."""
        return self._suggest_with("suggest_categorical", name, choices)

    def suggest_uniform(self, name: str, low: float, high: float) -> float:
        """Collective. Deprecated by Optuna in favour of `suggest_float`."""
        _deprecated("suggest_uniform", "suggest_float(...)")
        return self.suggest_float(name, low, high)

    def suggest_loguniform(self, name: str, low: float, high: float) -> float:
        """Collective. Deprecated by Optuna in favour of `suggest_float`."""
        _deprecated("suggest_loguniform", "suggest_float(..., log=True)")
        return self.suggest_float(name, low, high, log=True)

    def suggest_discrete_uniform(self, name: str, low: float, high: float, q: float) -> float:
        """Collective. Deprecated by Optuna in favour of `suggest_float`."""
        _deprecated("suggest_discrete_uniform", "suggest_float(..., step=q)")
        return self.suggest_float(name, low, high, step=q)

    def report(self, value: float, step: int) -> None:
        """Store an intermediate value, for the pruner.

        Collective. Rank 0's value counts; the others may pass the same or None.
        """
        self._call("report", TrialCall("report", (value, step)), value, f"(step={step})")

    def should_prune(self) -> bool:
        """Ask the pruner whether to stop this trial.

        Collective: every rank of the trial must call it, and all get the same answer.
        """
        answer: bool = self._call("should_prune", TrialCall("should_prune"))
        if self._context.lockstep:
            self._context.lockstep.may_prune = answer
        return answer

    def set_user_attr(self, key: str, value: Any) -> None:
        """Collective: store rank 0's `value` under rank 0's `key`."""
        self._call("set_user_attr", TrialCall("set_user_attr", (key, value)))

    def set_constraint(self, key: str, value: float) -> None:
        """Collective: store rank 0's constraint. A value of zero or less is feasible."""
        self._call("set_constraint", TrialCall("set_constraint", (key, value)))

    @property
    def number(self) -> int:
        return self._context.spec.number

    @property
    def rank(self) -> int:
        """This process's rank among those that run the trial, from 0."""
        return self._context.transport.rank

    @property
    def world_size(self) -> int:
        """How many ranks run the trial."""
        return len(self._context.placement.ranks)

    @property
    def seed(self) -> int:
        """It stays with this trial through retries and reruns. Nothing is seeded with it by us."""
        spec = self._context.spec
        return seed_of(spec.number, spec.facts["system_attrs"])

    @property
    def params(self) -> dict[str, Any]:
        return self._copy_of("params")

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return self._copy_of("distributions")

    @property
    def user_attrs(self) -> dict[str, Any]:
        return self._copy_of("user_attrs")

    @property
    def constraints(self) -> dict[str, float]:
        return self._copy_of("constraints")

    @property
    def datetime_start(self) -> datetime.datetime | None:
        return self._context.spec.datetime_start

    @property
    def study(self) -> Any:  # type: ignore[override]
        """The `MultiNodeStudy` that runs this trial. After ``ask``, rank 0's real study."""
        if self._context.study is None:
            raise UnavailableError(
                "This trial has no `study`. One that `optimize` made has it on every rank, and "
                "one from `ask` on rank 0."
            )
        return self._context.study

    @property
    def storage(self) -> BaseStorage:  # type: ignore[override]
        """For the trial's first rank alone: the study's storage, as Optuna's helpers use it."""
        context = self._context
        if context.transport.rank != 0:
            raise UnavailableError(
                "Only a trial's first rank reaches `trial.storage`, which helpers such as "
                f"`upload_artifact` use, and this is rank {context.transport.rank} of trial "
                f"{self.number}. Call the helper on the trial's rank 0 alone."
            )
        if context.delegate is not None and not isinstance(context.delegate, Trial):
            raise UnavailableError(
                f"This trial was made from a {type(context.delegate).__name__}, which has no "
                "`storage`. Use a trial from `optimize` or `ask`."
            )
        return Relay(self._call_storage)

    def _call_storage(self, method: str, args: tuple[Any, ...]) -> Any:
        lockstep, answerer = self._context.lockstep, self._context.answerer
        if lockstep and not isinstance(lockstep.phase, Running):
            raise UpdateFinishedTrialError(
                f"`trial.storage` was used after the objective of trial {self.number} had ended. "
                "Call the helper before the objective returns."
            )
        assert answerer is not None
        return answerer(TrialCall("storage", (method, *args))).result

    @property
    def _trial_id(self) -> int:  # type: ignore[override]
        return self._context.spec.trial_id

    @property
    def relative_params(self) -> dict[str, Any]:
        raise UnavailableError("`relative_params` stays with the sampler. Read `trial.params`.")

    @property
    def checkpoint_dir(self) -> Path:
        """A folder that belongs to this trial and its retries. Reading this creates it."""
        folder = self._context.spec.checkpoint_dir
        if folder is None:
            raise UnavailableError(
                "This trial has no place for checkpoints. Pass `checkpoint_dir=...` to "
                "`optuna_mn.create_study` or `load_study`: a folder that every rank can reach. "
                "In place of a FrozenTrial or FixedTrial, which has none, use `study.rerun`."
            )
        if not self._context.has_opened_folder:
            # This host may have looked for a checkpoint before an earlier attempt saved it.
            client_caches.open_tree(folder)
            self._context.has_opened_folder = True
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _deprecated(old: str, new: str) -> None:
    warnings.warn(f"Optuna has deprecated `{old}`. Use `{new}`.", FutureWarning, stacklevel=3)

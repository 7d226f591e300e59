"""The trial that the objective gets on every rank."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from optuna.distributions import BaseDistribution, CategoricalChoiceType
from optuna.trial import BaseTrial, FrozenTrial, Trial

from optuna_mn._lockstep import Lockstep
from optuna_mn._storage import internals
from optuna_mn._storage.values import as_sent
from optuna_mn._transport import Transport, transport_for

if TYPE_CHECKING:
    from typing_extensions import Self

    from optuna_mn._study import MultiNodeStudy

T = TypeVar("T")
Additions = dict[str, dict[str, Any]]


@dataclasses.dataclass
class TrialView:
    """What every rank knows about the trial."""

    number: int
    trial_id: int
    datetime_start: datetime.datetime | None
    checkpoint_dir: Path | None
    params: dict[str, Any]
    distributions: dict[str, BaseDistribution]
    user_attrs: dict[str, Any]
    constraints: dict[str, float]
    system_attrs: dict[str, Any] = dataclasses.field(default_factory=dict)


class MultiNodeTrial(BaseTrial):
    """An Optuna trial that several ranks run together.

    Every method is collective: all ranks of the trial call it, in the same order. Rank 0 acts,
    with its own arguments, and every rank gets the same answer or the same error. Every property
    is local, so one rank may read it alone.

    ``optimize`` makes these. To use ``ask`` and ``tell``, all ranks make one together::

        trial = MultiNodeTrial(study.ask() if study.rank == 0 else None, comm)
    """

    def __init__(self, trial: BaseTrial | None, comm: Any = None) -> None:
        transport = transport_for(comm)
        view = transport.gate.from_first(type(self).__name__, lambda: self._view_of(trial))
        self._join(trial, view, transport, comm, None)

    @classmethod
    def _view_of(cls, trial: BaseTrial | None, checkpoint_dir: Path | None = None) -> TrialView:
        if not isinstance(trial, BaseTrial):
            raise TypeError(
                f"Rank 0 must pass an Optuna trial, not {type(trial).__name__}. "
                "The other ranks pass None."
            )
        held = internals.held_by(trial)
        return TrialView(
            trial.number,
            internals.trial_id(trial) if isinstance(trial, (Trial, FrozenTrial)) else -1,
            trial.datetime_start,
            checkpoint_dir,
            held.params,
            held.distributions,
            held.user_attrs,
            held.constraints,
        )

    @classmethod
    def _of_study(
        cls, trial: Trial | None, view: TrialView, group: Transport, comm: Any, study: Any
    ) -> Self:
        joined = cls.__new__(cls)
        joined._join(trial, view, group, comm, study)
        return joined

    def _join(
        self, trial: Any, view: TrialView, transport: Transport, comm: Any, study: Any
    ) -> None:
        self._real = trial
        self._view = view
        self._transport = transport
        self._comm = comm
        self._study: MultiNodeStudy | None = study
        self._leaves_cycles = False
        """Set by framework pieces whose objects only the garbage collector can free."""

    def _ask_first(
        self,
        call: str,
        act: Callable[[], T],
        additions: Callable[[], Additions] = dict,
        value: object = None,
        detail: str = "",
    ) -> T:
        """Have rank 0 `act`, and bring every rank its result and its `additions` to the view."""
        result, added = self._transport.gate.from_first(
            call, lambda: (act(), additions() | self._side_effects()), value, detail
        )
        for field, items in added.items():
            getattr(self._view, field).update(items)
        return result

    def _side_effects(self) -> Additions:
        return {}

    def _suggest(self, method: str, name: str, *args: Any, **kwargs: Any) -> Any:
        def additions() -> Additions:
            held = internals.held_by(self._real)
            return {
                "params": {name: held.params[name]},
                "distributions": {name: held.distributions[name]},
            }

        return self._ask_first(
            f"{method}({name!r})",
            lambda: getattr(self._real, method)(name, *args, **kwargs),
            additions,
        )

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        """Collective: a float between `low` and `high`, the same on every rank."""
        value: float = self._suggest("suggest_float", name, low, high, step=step, log=log)
        return value

    def suggest_int(
        self, name: str, low: int, high: int, *, step: int = 1, log: bool = False
    ) -> int:
        """Collective: an integer between `low` and `high`, the same on every rank."""
        value: int = self._suggest("suggest_int", name, low, high, step=step, log=log)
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
        return self._suggest("suggest_categorical", name, choices)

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
        self._ask_first(
            "report", lambda: self._real.report(value, step), value=value, detail=f"(step={step})"
        )

    def should_prune(self) -> bool:
        """Ask the pruner whether to stop this trial.

        Collective: every rank of the trial must call it, and all get the same answer.
        """
        answer = self._ask_first("should_prune", lambda: bool(self._real.should_prune()))
        if isinstance(self._transport.gate, Lockstep):
            self._transport.gate.may_prune = answer
        return answer

    def set_user_attr(self, key: str, value: Any) -> None:
        """Collective: store rank 0's `value` under rank 0's `key`."""
        self._ask_first(
            "set_user_attr",
            # A value that cannot be sent must not be stored.
            lambda: self._real.set_user_attr(key, as_sent(key, value)),
            lambda: {"user_attrs": {key: value}},
        )

    def set_constraint(self, key: str, value: float) -> None:
        """Collective: store rank 0's constraint. A value of zero or less is feasible."""
        self._ask_first(
            "set_constraint",
            lambda: self._real.set_constraint(key, value),
            lambda: {"constraints": self._real.constraints},
        )

    @property
    def number(self) -> int:
        return self._view.number

    @property
    def params(self) -> dict[str, Any]:
        return copy.deepcopy(self._view.params)

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return copy.deepcopy(self._view.distributions)

    @property
    def user_attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._view.user_attrs)

    @property
    def constraints(self) -> dict[str, float]:
        return dict(self._view.constraints)

    @property
    def datetime_start(self) -> datetime.datetime | None:
        return self._view.datetime_start

    @property
    def study(self) -> MultiNodeStudy:
        if self._study is None:
            raise AttributeError("Only a trial that `optimize` made has a `study`.")
        return self._study

    @property
    def checkpoint_dir(self) -> Path:
        """A folder that belongs to this trial and its retries. Reading this creates it."""
        folder = self._view.checkpoint_dir
        if folder is None:
            raise ValueError(
                "This study has no place for checkpoints. Pass `checkpoint_dir=...` to "
                "`optuna_mn.create_study` or `load_study`: a folder that every rank can reach."
            )
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _deprecated(old: str, new: str) -> None:
    warnings.warn(f"Optuna has deprecated `{old}`. Use `{new}`.", FutureWarning, stacklevel=3)

"""Drop-in replacements for the ChainerMN integration that Optuna 5 dropped."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import BaseTrial, FrozenTrial, Trial, TrialState

from optuna_mn._comm import transport_for
from optuna_mn._log import by_rank, logger
from optuna_mn._ranks.context import StudyContext
from optuna_mn._search.trials import trial_calls
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._storage import opening
from optuna_mn._storage.values import as_sent
from optuna_mn._study import MultiNodeStudy, check_is_plain
from optuna_mn._trial import MultiNodeTrial
from optuna_mn._trial_spec import Answer, TrialCall

T = TypeVar("T")


class ChainerMNTrial(MultiNodeTrial):
    """A `MultiNodeTrial` with the rest of the old integration's methods.

    All ranks may build one together, from a real trial on rank 0 and None elsewhere. It needs no
    closing.
    """

    def __init__(self, trial: BaseTrial | None, comm: Any) -> None:
        super().__init__(trial, comm)

    def _answer(self, call: TrialCall) -> Answer:
        answer = super()._answer(call)
        # Samplers and pruners write system attributes during any call.
        known, attrs = (
            self._context.spec.facts["system_attrs"],
            trial_calls.system_attrs_of(self._real),
        )
        changed = {k: v for k, v in attrs.items() if not _same(known.get(k, self), v)}
        return Answer(answer.result, answer.facts | {"system_attrs": changed})

    @property
    def _real(self) -> Any:
        return self._context.delegate

    @property
    def delegate(self) -> BaseTrial | None:
        """The real trial on rank 0."""
        return self._context.delegate

    @property
    def comm(self) -> Any:
        return self._context.comm

    @property
    def system_attrs(self) -> dict[str, Any]:
        return self._copy_of("system_attrs")

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        """Collective: an integer between `low` and `high`, the same on every rank."""
        return super().suggest_int(name, low, high, step=step, log=log)

    def set_system_attr(self, key: str, value: Any) -> None:
        """Collective: store rank 0's `value` under rank 0's `key`."""

        def store() -> None:
            if isinstance(self._real, Trial):
                self._real.storage.set_trial_system_attr(self._trial_id, key, as_sent(key, value))
            else:
                self._real.system_attrs[key] = as_sent(key, value)

        self._on_first_rank("set_system_attr", store)

    def _call_with_mpi(self, func: Callable[[], T]) -> T:
        """Collective: run `func` on rank 0, and give every rank its result or its error."""
        return self._on_first_rank("_call_with_mpi", func)

    def _on_first_rank(self, label: str, func: Callable[[], T]) -> T:
        # All facts are sent, since `func` may have used the real trial.
        result: T = self._context.ask_first(
            label, lambda: Answer(func(), trial_calls.facts_of(self._real))
        )
        return result


class ChainerMNStudy(MultiNodeStudy):
    """A `MultiNodeStudy` in which every rank holds the study itself, as in the old integration.

    Making one and `optimize` are collective. Reads, writes and unknown attributes go to this
    rank's own `delegate`.

    Args:
        study: The same study on every rank, in a storage that is not in memory.
        comm: A ChainerMN communicator, or any object with an ``mpi_comm``.
    """

    def __init__(self, study: optuna.Study, comm: Any) -> None:
        job = transport_for(comm)
        names = job.check_in.from_all("ChainerMNStudy", lambda: _name_of_shared(study))
        if len(set(names)) > 1:
            raise ValueError(
                "The ranks hold studies with different names. Pass the same `study_name` on all.\n"
                + by_rank(enumerate(map(repr, names)))
            )
        if job.rank == 0 and opening.kind_of(study) == "sqlite":
            logger.warning(
                "Every rank of a ChainerMNStudy opens the database, and SQLite is not safe to "
                "share between hosts. Beyond one host, use PostgreSQL or `optuna_mn.create_study`."
            )
        store = TrialStore(study) if job.rank == 0 else None
        context = StudyContext(comm, job, job, store, None, lambda: study, ChainerMNTrial)
        vars(self).update(_delegate=study, _context=context, _config=None, _on_stop=None)
        vars(self)["_running"] = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        # This also lends the delegate's storage to the methods inherited from `optuna.Study`.
        if name == "_delegate":
            raise AttributeError(name)
        return getattr(self._delegate, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_on_stop":
            vars(self)[name] = value
        else:
            setattr(self._delegate, name, value)

    @property
    def delegate(self) -> optuna.Study:
        """This rank's own study."""
        study: optuna.Study = self._delegate
        return study

    def ask(self, fixed_distributions: dict[str, BaseDistribution] | None = None) -> Trial:
        """Local: each rank that calls it starts a trial."""
        return self.delegate.ask(fixed_distributions)

    def tell(
        self,
        trial: Trial | int,
        values: float | Sequence[float] | None = None,
        state: TrialState | None = None,
        skip_if_finished: bool = False,
    ) -> FrozenTrial:
        """Local."""
        return self.delegate.tell(trial, values, state, skip_if_finished)


def _name_of_shared(study: optuna.Study) -> str:
    check_is_plain(study)
    if opening.kind_of(study) in opening.IN_MEMORY:
        raise ValueError(
            "ChainerMNStudy cannot use in-memory storage, since every rank reads the study. Pass a "
            "`storage` URL, or use `optuna_mn.create_study`, which needs none."
        )
    return study.study_name


def _same(a: object, b: object) -> bool:
    try:
        return bool(a == b)
    except ValueError:
        return False

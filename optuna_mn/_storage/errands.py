"""Using a disk that may have stalled, from a thread that must stay free to end the job."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable

_TICK = 0.1


class Errands:
    """Runs calls in order, in the background. One thread at a time gives it calls."""

    def __init__(self, patience: float) -> None:
        self._ticks = round(patience / _TICK)
        self._unfinished: set[concurrent.futures.Future[bool]] = set()

    @property
    def is_behind(self) -> bool:
        return not all(each.done() for each in self._unfinished)

    def run(self, function: Callable[[], object]) -> bool:
        """Return whether it has ended in time with no `OSError`. If it is late, it still runs."""
        earlier = {each for each in self._unfinished if not each.done()}
        outcome = concurrent.futures.Future[bool]()
        self._unfinished = {*earlier, outcome}

        def call() -> None:
            concurrent.futures.wait(earlier)
            try:
                function()
                outcome.set_result(True)
            except OSError:
                outcome.set_result(False)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=call, name="optuna_mn-disk", daemon=True).start()
        # Ticks are counted, since a clock would also count an epoch that holds the GIL. A disk
        # that has been late already is not waited for again.
        waits = (concurrent.futures.wait([outcome], _TICK).done for _ in range(self._ticks))
        return not earlier and any(waits) and outcome.result()

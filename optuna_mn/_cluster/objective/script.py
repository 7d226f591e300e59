"""Making a worker, and the processes that it starts, look as if they had run the user's script."""

from __future__ import annotations

import dataclasses
import importlib.machinery
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Callable
from typing import Any

from optuna_mn._cluster.cluster import Setup
from optuna_mn._cluster.objective import shipping
from optuna_mn._cluster.objective.settings import Settings
from optuna_mn._options import Work

COPY_VARIABLE = "OPTUNA_MN_SCRIPT"
"""In a worker and its descendants, the path of the worker's copy of the script."""


class SetupFailed(Exception):
    """Its cause is what the `Cluster`'s ``setup`` raised."""


@dataclasses.dataclass(frozen=True)
class Script:
    """What a worker needs of the script, which it does not run."""

    argv: list[str]
    file: str | None
    settings: bytes
    work: bytes

    @classmethod
    def of_this_process(cls, work: bytes) -> Script:
        file = getattr(sys.modules["__main__"], "__file__", None)
        return cls(list(sys.argv), file, pickle.dumps(Settings.of_this_process()), work)

    def load(self, study: object) -> Work:
        """In a worker. `study` takes the place of the driver's."""
        sys.argv[:] = self.argv
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        if self.file:
            main.__file__ = self.file
        # A child that is not forked runs the module of this name as its own `__main__`.
        main.__spec__ = importlib.machinery.ModuleSpec(f"{__package__}.child_main", None)
        settings: Settings = pickle.loads(self.settings)

        def run_setup(setup: Setup) -> None:
            nonlocal settings
            settings.apply()
            try:
                setup()
            except (Exception, SystemExit) as error:
                raise SetupFailed from error
            settings = Settings.of_this_process()

        with tempfile.TemporaryFile() as copy:
            copy.writelines([self.settings, self.work])
            copy.seek(len(self.settings))
            # The file has no name, so it goes with this process, however that ends.
            os.environ[COPY_VARIABLE] = f"/proc/{os.getpid()}/fd/{os.dup(copy.fileno())}"
            work = shipping.unpack(copy, study, main, run_setup)
        # As in the script, the settings have the last word over what the imports have set.
        settings.apply()
        return work


def start_child() -> Callable[[str], Any]:
    """In a worker's child: take on the settings, and return a ``__getattr__`` for ``__main__``.

    The script's definitions are loaded once one is needed, since they may bring much data along.
    """
    copy = open(os.environ[COPY_VARIABLE], "rb")  # noqa: SIM115
    settings: Settings = pickle.load(copy)
    settings.apply()

    def look_up(name: str) -> Any:
        main = sys.modules["__main__"]
        if name.startswith("__") or vars(main).pop("__getattr__", None) is None:
            raise AttributeError(name)
        with copy:
            shipping.unpack(copy, None, main, lambda setup: None)
        settings.apply()
        return getattr(main, name)

    return look_up

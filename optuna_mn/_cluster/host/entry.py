"""The script that starts each of our processes: ``entry.py agent|supervisor|worker ...``.

It runs by its path, so that the first two need not import the package, with Optuna and NumPy.
"""

import importlib
import json
import os
import sys
import types

PATH_VARIABLE = "OPTUNA_MN_PATH"
_MODULES = {"agent": "host.agent", "supervisor": "host.supervisor", "worker": "objective.worker"}


def main() -> None:
    role = sys.argv.pop(1)
    sys.path[:] = json.loads(os.environ.pop(PATH_VARIABLE))
    if role != "worker":
        package = sys.modules["optuna_mn"] = types.ModuleType("optuna_mn")
        package.__path__ = [os.path.dirname(os.path.dirname(os.path.dirname(__file__)))]
    importlib.import_module(f"optuna_mn._cluster.{_MODULES[role]}").main()


if __name__ == "__main__":
    main()

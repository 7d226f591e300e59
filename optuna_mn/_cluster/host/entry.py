"""The script that starts each of our processes: ``entry.py agent|supervisor|worker ...``.

It runs by its path, so that the first two need not import the package, with Optuna and NumPy.
"""

import importlib
import importlib.util
import json
import os
import sys

PATH_VARIABLE = "OPTUNA_MN_PATH"
MODULES = {
    "agent": "optuna_mn._cluster.host.agent",
    "supervisor": "optuna_mn._cluster.host.supervisor",
    "worker": "optuna_mn._cluster.objective.worker",
}


def main() -> None:
    role = sys.argv.pop(1)
    sys.path[:] = json.loads(os.environ.pop(PATH_VARIABLE))
    if role != "worker":
        # The package's own `__init__.py` does not run, unless an agent asks for that later.
        folder = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        spec = importlib.util.spec_from_file_location("optuna_mn", f"{folder}/__init__.py")
        assert spec is not None
        sys.modules["optuna_mn"] = importlib.util.module_from_spec(spec)
    importlib.import_module(MODULES[role]).main()


if __name__ == "__main__":
    main()

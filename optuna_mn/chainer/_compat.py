"""Imports Chainer 7.8.1, its last release, on a current Python and NumPy.

NumPy is left as it was found. The two places in Chainer that use names which NumPy has removed
get their own view of it.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import sys
import types
import warnings
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet

_SCTYPES = {
    "int": [np.int8, np.int16, np.int32, np.int64],
    "float": [np.float16, np.float32, np.float64, np.longdouble],
}
_NEWER_CUPY_NAMES = ["cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"]


class _OlderNumPy:
    sctypes = _SCTYPES
    float = float

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _warn_of_unsupported_versions() -> None:
    """Chainer's warning about the versions of CuPy and iDeep, which it gives while importing."""
    if os.environ.get("CHAINER_WARN_VERSION_MISMATCH", "1") != "1":
        return
    for needed in sys.modules["chainer._version"]._optional_dependencies:
        newer_names = _NEWER_CUPY_NAMES if needed["name"] == "CuPy" else []
        for name in needed["packages"] + newer_names:
            for found in importlib.metadata.distributions(name=name):
                if not SpecifierSet(needed["specifier"]).contains(found.version, prereleases=True):
                    warnings.warn(
                        f"{needed['name']} ({name}) version {found.version} may not be compatible "
                        f"with this version of Chainer, which supports {needed['specifier']}. See "
                        f"{needed['help']}",
                        stacklevel=2,
                    )


def _import_chainer() -> None:
    if importlib.util.find_spec("chainer") is None:
        raise ImportError(
            "Chainer is not installed. Its build needs an older setuptools, so see the README for "
            "the command that installs the `chainer` extra."
        )
    # Chainer's own check needs `numpy.distutils` and `pkg_resources`, which are both gone.
    check = types.ModuleType("chainer._environment_check")
    vars(check)["check"] = _warn_of_unsupported_versions
    sys.modules.setdefault(check.__name__, check)

    lacks_sctypes = "sctypes" not in vars(np)
    vars(np).setdefault("sctypes", _SCTYPES)
    try:
        importlib.import_module("chainer")
    finally:
        if lacks_sctypes:
            del vars(np)["sctypes"]
    vars(sys.modules["chainer.functions.array.as_strided"])["np"] = _OlderNumPy()
    # Only this function, because the rest of its module asks whether `xp is numpy`.
    resize = vars(sys.modules["chainer.functions.array.resize_images"])
    old = resize["compute_indices_and_weights"]
    resize[old.__name__] = types.FunctionType(old.__code__, resize | {"numpy": _OlderNumPy()})


_import_chainer()

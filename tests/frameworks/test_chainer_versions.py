"""Importing Chainer through us keeps its warning about CuPy's version."""

import sys

import pytest
from harness import processes


@pytest.mark.parametrize(
    ("name", "version", "warns"), [("cupy_cuda12x", "13.3.0", True), ("cupy", "7.8.0", False)]
)
def test_an_unsupported_cupy_is_warned_of(tmp_path, name, version, warns):
    (record := tmp_path / f"{name}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")

    code, output = processes.run([sys.executable, "-c", "import optuna_mn.chainer"], tmp_path)

    assert code == 0, output
    assert (f"version {version} may not be compatible" in output) == warns

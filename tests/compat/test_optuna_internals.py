"""Pins what `optuna_mn/_compat/optuna.py` relies on. If it fails, Optuna has changed."""

import ast
import inspect

import optuna
import pytest
from harness.processes import ROOT

from optuna_mn._compat import optuna as internals

ADAPT = "This Optuna has changed a private name: adapt optuna_mn/_compat/optuna.py."


@pytest.fixture
def study(tmp_path):
    storage = optuna.storages.RDBStorage(f"sqlite:///{tmp_path}/study.db", heartbeat_interval=7)
    return optuna.create_study(storage=storage)


def private_names(path):
    """The private attributes that a file reads from anything but its own objects."""
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.startswith("__")
        and not (isinstance(node.value, ast.Name) and node.value.id in ("self", "cls"))
    }


def test_every_private_name_exists(study, tmp_path):
    trial = optuna.Trial(study, internals.trial_id(study.ask()))
    file = optuna.storages.journal.JournalFileBackend(str(tmp_path / "journal.log"))
    journal = optuna.storages.JournalStorage(file)
    samplers = (optuna.samplers.GridSampler({}), optuna.samplers.BruteForceSampler())
    owners = (study, trial, study._storage, study._storage._backend, journal, file, *samplers)
    bracket = optuna.pruners.HyperbandPruner()._create_bracket_study(study, 0)
    owners += (bracket, optuna.distributions.FloatDistribution(0, 1))

    used = private_names(ROOT / "optuna_mn/_compat/optuna.py")

    assert len(used) >= 10
    assert [name for name in used if not any(hasattr(o, name) for o in owners)] == [], ADAPT


def test_no_other_file_uses_them():
    theirs = private_names(ROOT / "optuna_mn/_compat/optuna.py")
    for path in (ROOT / "optuna_mn").rglob("*.py"):
        if path.parent.name != "_compat":
            assert not private_names(path) & theirs, path


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (optuna.Study._log_completed_trial, "self values number params"),
        (optuna.Trial._suggest, "self name distribution"),
        (optuna.Study._pop_waiting_trial_id, "self"),
        (optuna.storages.RDBStorage._get_stale_trial_ids, "self study_id"),
        (
            optuna.storages.RDBStorage._get_trials,
            "self study_id states included_trial_ids trial_id_greater_than",
        ),
        (
            optuna.storages.RDBStorage._get_prepared_new_trial,
            "self study_id template_trial session",
        ),
        (internals.tell, "study trial value_or_values state skip_if_finished suppress_warning"),
        (internals.ProgressBar, "is_valid n_trials timeout"),
        (internals.ProgressBar.update, "self elapsed_seconds study"),
    ],
)
def test_signatures(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split(), ADAPT


def test_behaviour(study):
    with internals.optimizing(study):
        study.stop()
    storage = internals.uncached(internals.storage_of(study))
    ids = [internals.trial_id(study.ask()) for _ in range(3)]
    optuna.Trial(study, ids[1]).set_constraint("c", 1)

    [read] = internals.read_trials(storage, internals.study_id(study), ids[1:2])

    assert internals.was_stopped(study), ADAPT
    assert internals.has_known_schema(storage), "Optuna's tables have changed: review sql.py."
    assert internals.heartbeat_interval(storage) == 7, ADAPT
    assert list(read.system_attrs) == [f"{internals.CONSTRAINTS_KEY}:c"], ADAPT
    assert internals.why_unacceptable(study, 1) is None, ADAPT
    assert "None" in internals.why_unacceptable(study, None), ADAPT

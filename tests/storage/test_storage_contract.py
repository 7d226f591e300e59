"""Optuna's own test cases for storages, run on the write-behind buffer."""

import inspect
import shutil

import optuna
import pytest
from harness.postgres import with_driver
from harness.searching import extended, journal
from optuna.storages import BaseStorage
from optuna.testing.pytest_storages import StorageTestCase

from optuna_mn._storage import opening
from optuna_mn._storage.rescue import Rescue
from optuna_mn._storage.write_behind.buffer import Buffer


class Buffers(BaseStorage):
    """A buffer serves one study, so this opens one for each study and sends it that study's calls.

    Calls that name no existing study or trial go to the buffer that was opened last.
    """

    def __init__(self, real):
        self.real, self.buffers, self.owners = real, {}, {}

    def __reduce__(self):
        return self.latest.__reduce__()

    @property
    def latest(self):
        return next(reversed(self.buffers.values()), self.real)

    def create_new_study(self, directions, study_name=None):
        study_id = self.latest.create_new_study(directions, study_name)
        study = optuna.Study(self.real.get_study_name_from_id(study_id), self.real)
        self.buffers[study_id] = Buffer(study, Rescue(study.study_name, None))
        self.buffers[study_id].open()
        return study_id

    def delete_study(self, study_id):
        if study_id in self.buffers:
            self.buffers.pop(study_id).close()
        self.latest.delete_study(study_id)

    def route(self, name, *args, **kwargs):
        signature = inspect.signature(getattr(BaseStorage, name))
        given = signature.bind(self, *args, **kwargs).arguments
        study_id = given.get("study_id", self.owners.get(given.get("trial_id")))
        result = getattr(self.buffers.get(study_id, self.latest), name)(*args, **kwargs)
        if name == "create_new_trial":
            self.owners[result] = study_id
        return result

    def close(self):
        for buffer in self.buffers.values():
            buffer.close()


for name in {*dir(BaseStorage)} - {*vars(Buffers)}:
    if not name.startswith("_"):
        setattr(Buffers, name, lambda self, *a, _name=name, **k: self.route(_name, *a, **k))
Buffers.__abstractmethods__ = frozenset()


@pytest.fixture(scope="session")
def empty_tables(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "empty.db"
    optuna.storages.RDBStorage(f"sqlite:///{path}").engine.dispose()
    return path


class TestWriteBehind(StorageTestCase):
    @pytest.fixture(params=["sqlite", "path", *extended("postgresql", "journal")])
    def storage(self, request, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        if request.param == "journal":
            real = journal("journal.log")
        elif request.param == "path":
            real = opening.open_storage("study.journal", None, 0, must_exist=False)
        elif request.param == "postgresql":
            real = optuna.storages.RDBStorage(with_driver(request.getfixturevalue("database")))
        else:
            shutil.copy(request.getfixturevalue("empty_tables"), "study.db")
            real = optuna.storages.RDBStorage("sqlite:///study.db")
        buffers = Buffers(real)
        yield buffers
        buffers.close()
        if request.param in ("sqlite", "postgresql"):
            real.engine.dispose()

"""Choosing the back end that suits a study's storage."""

from __future__ import annotations

import optuna
from optuna.storages import RDBStorage

from optuna_mn._compat import optuna as internals
from optuna_mn._storage.journal.file import file_of
from optuna_mn._storage.write_behind.backend import Backend
from optuna_mn._storage.write_behind.journal import JournalBackend


def backend_for(study: optuna.Study) -> Backend:
    """This does not wait for the storage."""
    storage = internals.storage_of(study)
    arguments = (storage, internals.study_id(study), study.study_name)
    if file := file_of(storage):
        return JournalBackend(*arguments, file)
    if isinstance(internals.uncached(storage), RDBStorage):
        from optuna_mn._storage.write_behind.orm import OrmBackend

        return OrmBackend(*arguments)
    return Backend(*arguments)


def fastest(backend: Backend) -> Backend:
    """The same back end, or one with SQL of our own if the database says that it has the tables."""
    if isinstance(backend.direct, RDBStorage):
        from optuna_mn._storage.write_behind import sql

        if sql.suits(backend.cached):
            return sql.SqlBackend(backend.cached, backend.study_id, backend.study_name)
    return backend

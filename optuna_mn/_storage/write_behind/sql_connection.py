"""One connection to PostgreSQL or SQLite, which runs plain SQL in few round trips."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from optuna.exceptions import StorageInternalError

from optuna_mn._storage import connections
from optuna_mn._storage.write_behind.orm import translated

PLACEHOLDERS = {"pysqlite": "?", "psycopg2": "%s", "psycopg": "%s"}


class SqlConnection:
    """It connects when it is first used, and again after `close`."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._connection: sa.Connection | None = None
        self._unsent: list[tuple[str, Sequence[Any]]] = []

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        if self._engine.name == "sqlite":
            self.tell("BEGIN IMMEDIATE")
        else:
            self.tell(f"BEGIN; {connections.idle_limit_statement()}")
        try:
            yield
            self.ask("COMMIT")
        except BaseException:
            self._unsent.clear()
            with contextlib.suppress(StorageInternalError):
                self.ask("ROLLBACK")
            raise

    def tell(self, statement: str, *values: Any) -> None:
        """Run a statement along with the next one whose result is needed."""
        self._unsent.append((statement, values))

    def ask(self, statement: str, *values: Any) -> Any:
        """Run a statement, and return its rows, or if it has none the number that it changed."""
        batch, self._unsent = [*self._unsent, (statement, values)], []
        if self._engine.driver == "psycopg2":
            # It takes several statements in one round trip.
            texts, all_values = zip(*batch, strict=True)
            batch = [(";".join(texts), list(itertools.chain(*all_values)))]
        with translated():
            if self._connection is None:
                # A read then takes one round trip, where a transaction around it would take three.
                connection = self._engine.connect()
                self._connection = connection.execution_options(isolation_level="AUTOCOMMIT")
            for text, its_values in batch:
                marked = text.replace("?", PLACEHOLDERS[self._engine.driver])
                result = self._connection.exec_driver_sql(marked, tuple(its_values))
            return result.all() if result.returns_rows else result.rowcount

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(sa.exc.SQLAlchemyError):
                # Handing it back would reset it, which waits for a server that may be silent.
                connection.invalidate()
                connection.close()

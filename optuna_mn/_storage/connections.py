"""Noticing that a database server has gone silent, and getting a thread out of waiting for it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from optuna_mn.exceptions import DatabaseOutageError

if TYPE_CHECKING:
    from sqlalchemy import Engine

T = TypeVar("T")

TICK = 0.5
SILENCE_LIMIT = 45.0
"""Seconds without a reply after which a call outside ``optimize`` raises."""
ABANDONED_SECONDS = 4
"""The server ends a writing transaction that is idle for this long, and so frees its locks."""

_WRITES = ("INSERT", "UPDATE", "DELETE")
_this_thread = threading.local()
_pooled: weakref.WeakKeyDictionary[Engine, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class Watch:
    """Measures how long one thread has been waiting for a server's reply.

    It counts the ticks of another thread. A clock would also count an epoch that holds the GIL.
    """

    def __init__(self) -> None:
        self._silence: float | None = None

    def begin(self) -> None:
        """The calling thread is about to use the server."""
        _this_thread.watch = self
        self._silence = 0.0

    def end(self) -> None:
        self._silence = None

    @property
    def silence(self) -> float:
        return self._silence or 0.0

    def tick(self) -> float:
        """Count `TICK` seconds, and return those that have passed in silence."""
        if (silence := self._silence) is None:
            return 0.0
        self._silence = silence + TICK
        return silence + TICK


def bounded(function: Callable[[], T]) -> T:
    """Call a function that uses a server, and give up on it if the server stays silent."""
    watch, future = Watch(), concurrent.futures.Future[T]()

    def run() -> None:
        watch.begin()
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="optuna_mn-database", daemon=True).start()
    while not concurrent.futures.wait([future], TICK).done:
        if watch.tick() >= SILENCE_LIMIT:
            raise DatabaseOutageError(
                f"The database has not answered for {SILENCE_LIMIT:.0f} s. Check that the server "
                "is running and not locked, and that rank 0's host can reach it."
            )
    return future.result()


def idle_limit_statement() -> str:
    """PostgreSQL's. It holds for one transaction, so it works through PgBouncer."""
    return f"SET LOCAL idle_in_transaction_session_timeout = {ABANDONED_SECONDS * 1000:.0f}"


def prepare(engine: Engine) -> None:
    """Have a server's engine report to the `Watch` of whichever thread uses it."""
    import sqlalchemy

    if engine in _pooled:
        return
    records = _pooled[engine] = weakref.WeakSet()
    driver, is_mariadb = engine.driver, getattr(engine.dialect, "is_mariadb", False)

    def connected(connection: Any, record: Any) -> None:
        records.add(record)
        if driver == "psycopg":
            connection.prepare_threshold = None
        if is_mariadb:
            with contextlib.closing(connection.cursor()) as cursor:
                cursor.execute(f"SET idle_write_transaction_timeout = {ABANDONED_SECONDS}")

    listeners: list[tuple[str, Callable[..., None]]] = [
        ("connect", connected),
        ("checkout", lambda _, record, __: record.info.update(user=threading.get_ident())),
        ("checkin", lambda _, record: record.info.update(user=None)),
        ("before_cursor_execute", _waiting),
        ("commit", _waiting),
        ("rollback", _waiting),
        ("after_cursor_execute", _answered),
    ]
    if engine.name == "postgresql":
        # It goes first, since the reply to its own statement ends a wait.
        listeners.insert(0, ("before_cursor_execute", _limit_idle_time))
    for name, listener in listeners:
        sqlalchemy.event.listen(engine, name, listener)
    # The connections that are open already have missed the listeners.
    engine.dispose()


def cut(engine: Engine, thread: int | None) -> None:
    """Make `thread`'s wait for a PostgreSQL server fail. Idle connections are cut too."""
    for record in list(_pooled[engine]) if engine.name == "postgresql" else ():
        # The thread may be closing the connection at this moment.
        with contextlib.suppress(Exception):
            if record.info.get("user") in (None, thread):
                with socket.socket(fileno=os.dup(record.dbapi_connection.fileno())) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)


def _waiting(*_: Any) -> None:
    if watch := getattr(_this_thread, "watch", None):
        watch.begin()


def _answered(*_: Any) -> None:
    if watch := getattr(_this_thread, "watch", None):
        watch.end()


def _limit_idle_time(connection: Any, cursor: Any, statement: str, *_: Any) -> None:
    """For Optuna's own transactions. Those that only read may pause for long in a big study."""
    takes_locks = statement.startswith(_WRITES) or statement.endswith("FOR UPDATE")
    if takes_locks and not cursor.connection.autocommit and hasattr(_this_thread, "watch"):
        connection.exec_driver_sql(idle_limit_statement())

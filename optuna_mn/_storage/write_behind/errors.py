"""Telling the errors that pass from those that trying again cannot fix."""

from __future__ import annotations

import errno

from optuna.exceptions import StorageInternalError

from optuna_mn._storage.journal.reading import JournalFault

_OS_ERRORS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN),
    *(errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN),
    # GlusterFS gives the first while a server is away, and MooseFS the second.
    *(errno.ENOTCONN, errno.ENXIO),
}
# A lost connection, a read-only server, a transaction ended for being idle, a deadlock, too many
# clients, a lock, and a shutdown.
_POSTGRESQL_STATES = ("08", "25006", "25P03", "40", "53300", "55P03", "57")
_POSTGRESQL_REFUSALS = ("authentication failed", "does not exist", "pg_hba.conf")
_MYSQL_CODES = {
    *(1040, 1203, 1226),  # Too many clients.
    *(1047, 1053, 1317, 1927, 4031),  # A shutdown, or a session that was ended.
    *(1152, 1158, 1159, 1160, 1161, 2002, 2003, 2005, 2006, 2013, 2055),  # The network.
    *(1020, 1205, 1213),  # A conflict, a lock or a deadlock.
    *(1290, 1792, 1836),  # A read-only server.
}


class StudyDeletedError(StorageInternalError):
    """The study is no longer in its database."""


def may_pass(error: BaseException | None, dialect: str | None) -> bool:
    """Whether trying again could help. `dialect` is SQLAlchemy's name for the database, if any."""
    if error is None:
        return False
    if isinstance(error, OSError):
        return isinstance(error, ConnectionError | JournalFault) or error.errno in _OS_ERRORS
    if dialect is None:
        return False
    import sqlalchemy.exc

    if isinstance(error, sqlalchemy.exc.PendingRollbackError):
        # Optuna went on with a connection that had just been lost.
        return True
    if not isinstance(error, sqlalchemy.exc.DBAPIError):
        return may_pass(error.__cause__, dialect)
    driver_error, reason = error.orig, str(error.orig).lower()
    if dialect == "sqlite":
        return "locked" in reason or "busy" in reason
    if error.connection_invalidated:
        return True
    if dialect in ("mysql", "mariadb") and driver_error is not None:
        codes = (getattr(driver_error, "errno", None), *driver_error.args[:1])
        return any(code in _MYSQL_CODES for code in codes)
    state = getattr(driver_error, "pgcode", None) or getattr(driver_error, "sqlstate", None)
    if state and dialect == "postgresql":
        return str(state).startswith(_POSTGRESQL_STATES)
    refused = any(sign in reason for sign in _POSTGRESQL_REFUSALS)
    return isinstance(error, sqlalchemy.exc.OperationalError) and not refused


def reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]

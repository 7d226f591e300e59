"""Opening a storage and a study, with errors that name the cause and never the password."""

from __future__ import annotations

import gc
import glob
import hashlib
import os
import random
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import optuna
from optuna.exceptions import DuplicatedStudyError, ExperimentalWarning, StorageInternalError
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage

from optuna_mn._compat import optuna as internals
from optuna_mn._passwords import scrub
from optuna_mn._storage import connections, urls
from optuna_mn._storage.journal import file as journal
from optuna_mn._storage.journal import mending
from optuna_mn._storage.retries import Retry

if TYPE_CHECKING:
    from sqlalchemy.engine import URL, Engine

T = TypeVar("T")

Kind = Literal["objects", "sqlite in memory", "sqlite", "server", "journal", "other"]
IN_MEMORY = ("objects", "sqlite in memory")

Storage = str | os.PathLike[str] | BaseStorage

BEATS_BEFORE_LAPSE = 5
CONFIRM_SUFFIX = "-confirm"
"""After a search's name, it names the study that holds the runs of ``confirm``."""
_CREATION_ATTEMPTS = 12
# So that a host that has gone silent is an error, where TCP alone would wait for many minutes.
_LIBPQ_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
}
_MYSQL_DEFAULTS = {"connect_timeout": 10, "read_timeout": 20, "write_timeout": 20}

_in_memory_homes = weakref.WeakKeyDictionary[BaseStorage, str]()


def kind_of(study: optuna.Study) -> Kind:
    storage = internals.uncached(internals.storage_of(study))
    if isinstance(storage, InMemoryStorage):
        return "objects"
    if isinstance(storage, RDBStorage):
        if storage.engine.name != "sqlite":
            return "server"
        return "sqlite in memory" if _is_in_memory(storage.engine.url) else "sqlite"
    return "journal" if isinstance(storage, JournalStorage) else "other"


def kind_of_url(text: str) -> Kind:
    url = urls.parse(urls.with_installed_driver(text))
    if url.get_backend_name() != "sqlite":
        return "server"
    return "sqlite in memory" if _is_in_memory(url) else "sqlite"


def home_of(study: optuna.Study) -> str:
    """A hash of where the study is stored, which tells it from its copies."""
    storage = internals.uncached(internals.storage_of(study))
    place: object = type(storage).__name__
    if kind_of(study) in IN_MEMORY:
        place = _in_memory_homes.setdefault(storage, uuid.uuid4().hex)
    elif isinstance(storage, RDBStorage):
        url = storage.engine.url
        server = (url.host or url.query.get("host"), url.port, url.database)
        place = server if server_of(storage) else os.path.realpath(url.database or "")
    elif path := journal_path_of(storage):
        place = path
    return hashlib.sha256(ascii((place, internals.study_id(study))).encode()).hexdigest()[:32]


def address_of(study: optuna.Study) -> str | None:
    """The text that opens the study's storage from any folder, unless that holds a password."""
    storage = internals.uncached(internals.storage_of(study))
    if isinstance(storage, RDBStorage):
        url = storage.engine.url
        if not (server_of(storage) or "uri" in url.query):
            url = url.set(database=os.path.realpath(url.database or ""))
        text = url.render_as_string(hide_password=False)
        return None if url.password or scrub(text) != text else text
    return journal_path_of(storage)


def journal_path_of(storage: BaseStorage) -> str | None:
    """The file, whether the journal was given by its path or as Optuna's own object."""
    if file := internals.journal_file(storage):
        return os.path.realpath(file[0])
    ours = journal.file_of(storage)
    return ours.path if ours else None


def server_of(storage: BaseStorage | None) -> Engine | None:
    direct = storage and internals.uncached(storage)
    if isinstance(direct, RDBStorage) and direct.engine.name != "sqlite":
        return direct.engine
    return None


def interval_of(storage: BaseStorage) -> float | None:
    """The seconds between heartbeats, if the storage has them."""
    file = journal.file_of(storage)
    return file.heartbeat_interval if file else internals.heartbeat_interval(storage)


def callback_of(storage: BaseStorage) -> internals.StaleCallback | None:
    """What the storage wants done with a lost trial."""
    file = journal.file_of(storage)
    return file.retry if file else internals.stale_callback(storage)


def guard(storage: BaseStorage) -> None:
    """Ready a storage for silent servers and cut journals. Doing it again changes nothing."""
    mending.mend_before_each_append(storage)
    if engine := server_of(storage):
        connections.prepare(engine)


def in_bounded_time(storage: BaseStorage | None, function: Callable[[], T]) -> T:
    """Call a function that uses `storage` outside ``optimize``, where no buffer limits a wait."""
    return connections.bounded(function) if server_of(storage) else function()


def create(storage: BaseStorage | None, arguments: dict[str, Any]) -> optuna.Study:
    try:
        study = in_bounded_time(storage, lambda: optuna.create_study(storage=storage, **arguments))
    except DuplicatedStudyError:
        raise DuplicatedStudyError(
            f"The study {arguments['study_name']!r} exists already. Pass `load_if_exists=True` to "
            "continue it, or choose another `study_name`."
        ) from None
    asked = [arguments["direction"]] if arguments["direction"] else arguments["directions"]
    names = [getattr(direction, "name", direction).lower() for direction in asked or ()]
    stored = [direction.name.lower() for direction in study.directions]
    if names and names != stored:
        raise ValueError(
            f"The study {study.study_name!r} exists with the directions {stored}, but {names} were "
            "asked for. Pass the same directions, or choose another `study_name`."
        )
    return study


def searches_among(names: Collection[str]) -> list[str]:
    """The studies that may be meant if none is named, which leaves out ``confirm``'s."""
    of_runs = {name + CONFIRM_SUFFIX for name in names}
    return [name for name in names if name not in of_runs]


def study_of_runs(search: optuna.Study) -> optuna.Study | None:
    """The study of this search's ``confirm``, if there is one."""
    name = search.study_name + CONFIRM_SUFFIX
    try:
        return optuna.load_study(study_name=name, storage=internals.storage_of(search))
    except KeyError:
        return None


def load(storage: BaseStorage | None, arguments: dict[str, Any]) -> optuna.Study:
    if storage is None:
        raise ValueError("`load_study` needs the `storage` that holds the study.")
    if arguments["study_name"] is None:
        names = in_bounded_time(storage, lambda: optuna.get_all_study_names(storage))
        if len(searches := searches_among(names)) == 1:
            arguments = arguments | {"study_name": searches[0]}
    try:
        return in_bounded_time(storage, lambda: optuna.load_study(storage=storage, **arguments))
    except KeyError:
        names = in_bounded_time(storage, lambda: optuna.get_all_study_names(storage))
        raise KeyError(
            f"There is no study {arguments['study_name']!r} in this storage, which holds "
            f"{names}. Check the name and that the storage is the same "
            "on every host, or use `create_study`."
        ) from None


def open_storage(
    storage: Storage | None,
    heartbeat_interval: float | None,
    max_retries: int,
    *,
    must_exist: bool,
) -> BaseStorage | None:
    """Open a URL or a journal with heartbeats and retries. An object keeps its own settings."""
    if storage is None:
        return None
    if isinstance(storage, BaseStorage):
        guard(storage)
        return storage
    if path := journal.path_in(storage):
        return journal.open_journal(
            path, heartbeat_interval, Retry(max_retries), must_exist=must_exist
        )
    if not isinstance(storage, str):
        raise TypeError(
            "`storage` must be a URL such as 'sqlite:///study.db', a journal's path or an Optuna "
            f"storage object, not {type(storage).__name__}."
        )
    text = urls.with_installed_driver(storage)
    url = urls.parse(text)
    settings: dict[str, Any] = {"engine_kwargs": _engine_kwargs(url)}
    if url.get_backend_name() == "sqlite":
        _check_file(url, must_exist)
    if heartbeat_interval is not None and not _is_in_memory(url):
        settings["heartbeat_interval"] = heartbeat_interval
        settings["grace_period"] = BEATS_BEFORE_LAPSE * heartbeat_interval
    settings["heartbeat_stale_trial_callback"] = Retry(max_retries)

    def connect() -> RDBStorage:
        _check_connection(text, url, settings["engine_kwargs"])
        opened = _create_tables(text, url, settings)
        guard(opened)
        return opened

    return connect() if url.get_backend_name() == "sqlite" else connections.bounded(connect)


def open_existing(storage: str) -> BaseStorage | None:
    """Open a storage without making a file or a table. Return None if it lacks Optuna's tables."""
    import sqlalchemy

    # A script may have given a journal of any name, as a `Path`.
    if journal.path_in(storage) or ("://" not in storage and os.path.isfile(storage)):
        return open_storage(Path(storage), None, 0, must_exist=True)
    text = urls.with_installed_driver(storage)
    url = urls.parse(text)
    if url.get_backend_name() == "sqlite" and not os.path.isfile(url.database or ""):
        others = "".join(f" There is {name}." for name in storages_here())
        raise FileNotFoundError(f"The SQLite file {url.database} does not exist.{others}")
    _check_connection(text, url, engine_kwargs := _engine_kwargs(url))
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **engine_kwargs)
    try:
        has_tables = sqlalchemy.inspect(engine).has_table("studies")
    except sqlalchemy.exc.DBAPIError as error:
        raise _cannot_open(text, url, error) from None
    return open_storage(storage, None, 0, must_exist=True) if has_tables else None


def storages_here() -> list[str]:
    """A few files in the current folder that look like storages."""
    found = [*(f"sqlite:///{name}" for name in glob.glob("*.db")), *glob.glob("*.journal")]
    return sorted(found)[:5]


def _is_in_memory(url: URL) -> bool:
    in_memory = url.database in (None, "", ":memory:") or url.query.get("mode") == "memory"
    return url.get_backend_name() == "sqlite" and in_memory


def _engine_kwargs(url: URL) -> dict[str, Any]:
    if url.get_backend_name() == "sqlite":
        return {}
    kwargs: dict[str, Any] = {"pool_pre_ping": True}
    if url.drivername.startswith("postgresql+psycopg"):
        kwargs["connect_args"] = {k: v for k, v in _LIBPQ_DEFAULTS.items() if k not in url.query}
    if url.drivername == "postgresql+psycopg":
        # PgBouncer in transaction mode cannot keep prepared statements apart.
        kwargs["connect_args"]["prepare_threshold"] = None
    if url.drivername.partition("+")[2] in ("pymysql", "mysqldb") or url.drivername == "mysql":
        kwargs["connect_args"] = {k: v for k, v in _MYSQL_DEFAULTS.items() if k not in url.query}
    return kwargs


def _check_file(url: URL, must_exist: bool) -> None:
    if _is_in_memory(url) or "uri" in url.query:
        return
    path = os.path.abspath(url.database or "")
    if not os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(
            f"The SQLite file {path} cannot be made, because its folder does not exist. Create "
            "the folder, or fix the URL: three slashes start a relative path, four an absolute one."
        )
    if must_exist and not os.path.exists(path) and "{SCHEMA_VERSION}" not in path:
        raise FileNotFoundError(
            f"The SQLite file {path} does not exist. Fix the URL, or use `create_study`."
        )


def _check_connection(text: str, url: URL, engine_kwargs: dict[str, Any]) -> None:
    import sqlalchemy

    try:
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **engine_kwargs)
    except sqlalchemy.exc.NoSuchModuleError:
        raise ValueError(
            f"SQLAlchemy knows no database called {url.drivername!r}. The URL should start with "
            "'sqlite:///' or 'postgresql://'."
        ) from None
    except ImportError as error:
        package = "psycopg2-binary" if url.drivername.endswith("psycopg2") else error.name
        raise ImportError(
            f"The database driver for {url.get_backend_name()} is not installed ({error}). "
            f"Install it on rank 0's host: `pip install {package}`."
        ) from None
    if url.get_backend_name() != "sqlite":
        try:
            engine.connect().close()
        except Exception as error:
            raise _cannot_open(text, url, error) from None


def _create_tables(text: str, url: URL, settings: dict[str, Any]) -> RDBStorage:
    """Processes that open an empty database together race to do this; the losers try again."""
    attempts_left = _CREATION_ATTEMPTS
    # Optuna takes the URL for a format string.
    template = text if "{SCHEMA_VERSION}" in text else text.replace("{", "{{").replace("}", "}}")
    while True:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ExperimentalWarning)
                return RDBStorage(template, **settings)
        except RuntimeError:
            # Optuna's own advice on tables of another version.
            raise
        except Exception as error:
            attempts_left -= 1
            if not attempts_left:
                raise _cannot_open(text, url, error) from None
        # Closes the failed attempt's connection.
        gc.collect()
        time.sleep(random.SystemRandom().uniform(0.05, 0.3))


def _cannot_open(text: str, url: URL, error: BaseException) -> StorageInternalError:
    cause = error.__cause__ if isinstance(error, StorageInternalError) else error
    reason = " ".join(urls.without_password(str(getattr(cause, "orig", cause)), text).split())
    if url.get_backend_name() == "sqlite":
        where, fix = url.database, "Check that it is a SQLite file that you may write."
    else:
        where = f"{url.database!r} on {url.host or 'this host'}"
        fix = "Check that the server is running, and that rank 0's host can reach it."
        if "password" in reason or "denied" in reason or "does not exist" in reason:
            fix = "Check the user, the password and the database's name in the URL."
    return StorageInternalError(f"Cannot open the database {where}: {reason.rstrip('.')}. {fix}")

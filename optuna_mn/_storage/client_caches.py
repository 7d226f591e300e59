"""Getting past what a host has cached of a shared disk. It needs only the standard library."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from pathlib import Path

# A file system may lack these calls. A full disk is reported by the write that follows.
_HARMLESS = (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EPERM, errno.ENOSPC, errno.EDQUOT)
# A trial's folder lies in its study's, in `checkpoint_dir`. Any of the three may be new.
_PARENTS = 3
# A checkpoint can have thousands of folders.
_MOST_FOLDERS = 100


def renew_file(path: str) -> None:
    """Have this host see all that others have written. It needs the right to write the file.

    Opening a file is enough on NFS, but a GlusterFS client may go on showing its old size and
    content for a second. Calls that could change the file must go to the server.
    """
    with open(path, "r+b", buffering=0) as file:
        try:
            # The reply to this holds the true size.
            os.utime(file.fileno())
            if hasattr(os, "posix_fallocate") and os.fstat(file.fileno()).st_size:
                # The first byte has its space already, but the client drops its copy of the file.
                os.posix_fallocate(file.fileno(), 0, 1)
        except OSError as error:
            if error.errno not in _HARMLESS:
                raise


def drop_pages(path: str) -> None:
    """Have the file read from the server again. NFS may have cached a write that was half done."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def open_parents(path: Path) -> None:
    """NFS remembers for up to a minute that a name was missing, unless its folder is opened."""
    for parent in reversed(path.parents[:_PARENTS]):
        with contextlib.suppress(OSError):
            os.close(os.open(parent, os.O_RDONLY | os.O_DIRECTORY))


def open_tree(folder: Path) -> None:
    """Have this host see the folder, and the files that other hosts have made in it."""
    open_parents(folder)
    for _ in itertools.islice(os.walk(folder), _MOST_FOLDERS):
        pass

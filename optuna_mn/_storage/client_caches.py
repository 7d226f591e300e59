"""Getting past what a host has cached of a shared disk."""

from __future__ import annotations

import contextlib
import errno
import os

# A file system may lack these calls. A full disk is reported by the write that follows.
_HARMLESS = (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EPERM, errno.ENOSPC, errno.EDQUOT)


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

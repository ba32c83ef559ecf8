"""Locks between processes. The system lifts one when its holder ends, however that happens."""

import errno
import fcntl
import logging
import os
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)


def lock(path: Path) -> int | None:
    """A descriptor to close when done, or None if another process holds the lock.

    `path` is a folder or a file, which is made if missing and which its holder may delete.
    Only a file's lock is seen from other machines over NFS.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            if path.parent.exists():
                raise
            continue  # The last holder has just tidied up.
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            return None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                os.close(handle)
                raise
            logger.warning("The file system of %s has no locks. Start no second run on it.", path)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(handle), path.stat()):
                return handle
        os.close(handle)

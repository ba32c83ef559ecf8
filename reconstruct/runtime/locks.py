"""File locks between processes. The system releases a lock when its process exits or crashes."""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

logger = logging.getLogger(__name__)


def lock_file(path: Path, timeout_s: float) -> filelock.BaseFileLock:
    """Create and lock a file, or raise `TimeoutError`. The holder may delete the file and its folder."""
    lock = filelock.FileLock(path, timeout_s)
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with _warn_if_unsupported(path):
                lock.acquire()
            return lock
        except FileNotFoundError:  # The last holder may have deleted the folder while this process waited.
            if path.parent.exists():
                raise


def lock_folder(folder: Path) -> int | None:
    """Lock a folder without writing into it. Over NFS, other machines do not see this lock.

    Return a descriptor that releases the lock when closed, or None if another process holds the lock.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    with _warn_if_unsupported(folder):
        if not filelock.lock_descriptor(descriptor, blocking=False):
            os.close(descriptor)
            return None
    return descriptor


def remove_abandoned_folders(prefix: str) -> None:
    """Delete the temporary folders whose names start with `prefix` and that no process has locked."""
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with suppress(OSError):
            if folder.is_dir() and (descriptor := lock_folder(folder)) is not None:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(descriptor)


@contextmanager
def _warn_if_unsupported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        logger.warning("The file system of %s has no locks. Start no second run on it.", path)

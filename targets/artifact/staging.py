"""Writes files so that a kill, a write error or a concurrent writer never leaves partial content at their paths.

Files are built in a staging directory on the destination's file system, and then renamed. Every lock is an
`flock` on a directory's own descriptor: it needs no lock file, and the kernel releases it when its process dies.
"""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stridec.targets.errors import convert_os_errors

STAGING_PREFIX = ".stridec-staging-"
_MAX_CREATE_ATTEMPTS = 10


@contextmanager
def lock_directory(directory: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Hold an `flock` of type `operation`. It excludes other threads as well as other processes."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    with ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, operation)
        cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        yield


@contextmanager
def create_staging_directory(directory: Path, *, create_parents: bool = False) -> Iterator[Path]:
    """Yield an empty subdirectory of `directory`, and remove it on exit, with those of killed processes.

    With `create_parents`, create `directory` and its ancestors, and remove them again if the block raises.
    """
    missing = [path for path in (directory, *directory.parents) if create_parents and not path.exists()]
    try:
        with ExitStack() as cleanup:
            cleanup.callback(_remove_abandoned_staging, directory)
            _remove_abandoned_staging(directory)
            yield _create_locked_subdirectory(directory, create_parents, cleanup)
    except BaseException:
        for path in missing:
            with suppress(OSError):
                path.rmdir()
        raise


def write_file(path: Path, content: bytes) -> None:
    """Replace the content of `path` atomically. Follows symbolic links, and keeps the file's permissions."""
    with convert_os_errors(f"cannot write {path}"):
        destination = Path(os.path.realpath(path))
        if path.exists() and not destination.is_file():  # a pipe or a device has no content to preserve
            path.write_bytes(content)
            return
        with create_staging_directory(destination.parent) as staging_directory:
            staged = staging_directory / destination.name
            staged.write_bytes(content)
            if destination.exists():
                if not os.access(destination, os.W_OK):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
                shutil.copymode(destination, staged)
            sync_paths([staged])
            os.replace(staged, destination)


def sync_paths(paths: Iterable[Path]) -> None:
    """Flush files or directories to disk, so that a rename that follows cannot be persisted before them."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _create_locked_subdirectory(directory: Path, create_parents: bool, cleanup: ExitStack) -> Path:
    """Retries because another writer's cleanup can remove `directory`, or the subdirectory before it is locked."""
    for _ in range(_MAX_CREATE_ATTEMPTS):
        with suppress(FileNotFoundError):
            if create_parents:
                directory.mkdir(parents=True, exist_ok=True)
            path = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=directory)).absolute()
            cleanup.enter_context(lock_directory(path))
            if path.exists():
                return path
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))


def _remove_abandoned_staging(directory: Path) -> None:
    """A staging directory is locked while it is in use, so an unlocked one is abandoned."""
    for path in directory.glob(f"{STAGING_PREFIX}*"):
        with suppress(OSError), lock_directory(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(path)

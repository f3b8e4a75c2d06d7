"""Writes and reads an export directory without modifying unrelated files in it.

An export is a transaction. It builds its files in a staging directory, locks the export directory, and commits by
renaming the staging directory to `_COMMIT_DIRECTORY`. Only then does it move the files into place, the manifest
last. If it is killed before the commit, nothing has changed. If after, the next export or load completes the moves.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from stridec.targets.artifact.manifest import MANIFEST_SUFFIX, Manifest, compute_checksum
from stridec.targets.artifact.staging import create_staging_directory, lock_directory, sync_paths
from stridec.targets.errors import Error, convert_os_errors

_COMMIT_DIRECTORY = ".stridec-committed-export"


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise Error(
            f"the name {name!r} will be a C identifier: use a letter, then up to 99 letters, digits and underscores"
        )
    if name.startswith("pthread_"):  # NAME_init would replace a function that the thread pool calls
        raise Error(f"the name {name!r} will be a C identifier, and POSIX reserves the prefix 'pthread_'")


def write_export(directory: Path, manifest: Manifest, make_files: Callable[[Path], list[str]]) -> None:
    """Export the files that `make_files` creates in an empty staging directory and whose names it returns.

    They may replace only unmodified files from a previous export of the same name.
    """
    manifest_file = manifest.name + MANIFEST_SUFFIX
    with (
        convert_os_errors(f"cannot export to {directory}"),
        create_staging_directory(directory, create_parents=True) as staging_directory,
    ):
        files = make_files(staging_directory)
        checksums = {file: compute_checksum(staging_directory / file) for file in files}
        replace(manifest, files=checksums).write(staging_directory)
        sync_paths([*(staging_directory / file for file in (*files, manifest_file)), staging_directory])
        with lock_directory(directory):
            _apply_commit(directory)
            replaceable = _find_replaceable_files(directory, manifest_file)
            for file in files:
                if file not in replaceable and os.path.lexists(directory / file):
                    raise Error(
                        f"{directory / file} is not an unmodified file of a previous export "
                        "and would be overwritten: move it, or choose another directory or name"
                    )
            os.replace(staging_directory, directory / _COMMIT_DIRECTORY)
            _apply_commit(directory)


@contextmanager
def lock_for_reading(directory: Path) -> Iterator[None]:
    """Hold a lock that blocks exports to `directory`. First complete any committed export that was killed."""
    if not directory.is_dir():
        raise Error(f"{directory} is not a directory")
    with ExitStack() as lock:
        with convert_os_errors(f"cannot open the export in {directory}"):
            lock.enter_context(lock_directory(directory, fcntl.LOCK_SH))
            if (directory / _COMMIT_DIRECTORY).exists():
                lock.close()
                lock.enter_context(lock_directory(directory))
                _apply_commit(directory)
        yield


def read_manifest(directory: Path, name: str | None) -> Manifest:
    names = sorted(path.name.removesuffix(MANIFEST_SUFFIX) for path in directory.glob(f"*{MANIFEST_SUFFIX}"))
    if not names:
        raise Error(f"{directory} contains no exported model: it has no *{MANIFEST_SUFFIX}")
    if name not in names and (name is not None or len(names) > 1):
        raise Error(f"{directory} contains the models {', '.join(names)}: specify one by name")
    return Manifest.read(directory / f"{name or names[0]}{MANIFEST_SUFFIX}")


def verify_checksums(directory: Path, manifest: Manifest, files: list[str]) -> None:
    """Raise unless `files` match their checksums. A mismatched library would write outside its buffers."""
    for file in files:
        if not manifest.matches_checksum(directory, file):
            raise Error(f"{directory / file} is missing, or has changed since it was exported")


def _find_replaceable_files(directory: Path, manifest_file: str) -> set[str]:
    if not os.path.lexists(directory / manifest_file):
        return set()
    previous = Manifest.read(directory / manifest_file)
    return {file for file in previous.files if previous.matches_checksum(directory, file)}


def _apply_commit(directory: Path) -> None:
    """Move a committed export's files into `directory`, which must be locked. Idempotent at every step.

    A file that the user has written since the commit is kept, and so differs from the new manifest's checksum.
    """
    commit_directory = directory / _COMMIT_DIRECTORY
    if not commit_directory.exists():
        return
    for manifest_path in list(commit_directory.glob(f"*{MANIFEST_SUFFIX}")):  # one, or none if it has been moved
        sync_paths([directory])
        files, replaceable = Manifest.read(manifest_path).files, _find_replaceable_files(directory, manifest_path.name)
        for file in replaceable.difference(files):
            (directory / file).unlink()
        for file in files:
            if (commit_directory / file).exists() and (file in replaceable or not os.path.lexists(directory / file)):
                os.replace(commit_directory / file, directory / file)
        os.replace(manifest_path, directory / manifest_path.name)
        sync_paths([directory])
    shutil.rmtree(commit_directory)

"""Copies a bundle to the directory of `tune --export`, as a transaction like a model's export."""

import os
import shutil
from pathlib import Path

from stridec.targets.artifact.staging import STAGING_PREFIX, create_staging_directory, lock_directory, sync_paths
from stridec.targets.errors import Error
from stridec.tuning.measurement.bundle import SCRIPT, Bundle

_COMMIT_DIRECTORY = ".stridec-committed-bundle"


def require_empty_directory(directory: Path) -> None:
    """Raise unless `directory` is absent or empty. First completes a copy that was killed after its commit."""
    if directory.exists():
        with lock_directory(directory):
            _require_no_entries(directory)


def copy_bundle(bundle: Bundle, directory: Path) -> None:
    """A kill or a write error leaves either no file of `bundle` in `directory`, or a commit of all of them."""
    with create_staging_directory(directory, create_parents=True) as staging_directory:
        for file in bundle.runner_files:
            (staging_directory / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(bundle.directory / file, staging_directory / file)
        sync_paths(staging_directory / file for file in bundle.runner_files)
        with lock_directory(directory):
            _require_no_entries(directory)
            os.replace(staging_directory, directory / _COMMIT_DIRECTORY)
            _apply_commit(directory)


def _require_no_entries(directory: Path) -> None:
    _apply_commit(directory)
    if any(not path.name.startswith(STAGING_PREFIX) for path in directory.iterdir()):
        raise Error(f"{directory} is not empty: a bundle needs a new or empty directory")


def _apply_commit(directory: Path) -> None:
    """The script moves last, so an incomplete bundle cannot be run."""
    commit_directory = directory / _COMMIT_DIRECTORY
    if commit_directory.exists():
        for path in sorted(commit_directory.iterdir(), key=lambda path: path.name == SCRIPT):
            if not os.path.lexists(directory / path.name):
                os.replace(path, directory / path.name)
        shutil.rmtree(commit_directory)

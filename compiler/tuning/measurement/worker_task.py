"""Runs a trial on a Dask worker. It is sent as source text, so it imports only the standard library."""

import fcntl
import os
import subprocess
import tempfile
from pathlib import Path


def run_trial(script: str, files: dict[str, bytes], trial_index: int) -> tuple[int, bytes, bytes]:
    """Unpack `files` and run `script`. Returns its exit status, standard output and standard error."""
    lock_descriptor = os.open(tempfile.gettempdir(), os.O_RDONLY)
    try:
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX)  # one trial at a time on a machine, for any number of workers
        with tempfile.TemporaryDirectory(prefix="stridec-") as directory:
            for name, content in files.items():
                Path(directory, name).parent.mkdir(exist_ok=True)
                Path(directory, name).write_bytes(content)
            process = subprocess.run(["sh", script, str(trial_index)], cwd=directory, capture_output=True)
    finally:
        os.close(lock_descriptor)
    return process.returncode, process.stdout, process.stderr

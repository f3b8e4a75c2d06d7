"""Runs external programs, mainly those in the `ziglang` wheel: clang, lld, ar and a C library."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import ziglang

from stridec.targets.errors import Error, convert_os_errors

ZIG = str(Path(ziglang.__file__).with_name("zig"))


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="stridec-") as directory:
        yield Path(directory)


def run(command: Sequence[str], directory: Path, stdin: bytes = b"", variables: Mapping[str, str] = {}) -> bytes:
    """Run `command` in a temporary `directory` with extra environment `variables`, and return its standard output."""
    # zig caches each file that it compiles. Only the C libraries, in its global cache, are worth keeping.
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(directory / "zig-cache"), **variables}
    with convert_os_errors(f"cannot run {command[0]}"):
        process = subprocess.run(command, cwd=directory, env=environment, input=stdin, capture_output=True)
    if process.returncode:
        stderr = process.stderr.decode(errors="replace").strip()
        raise Error(f"{Path(command[0]).name} failed with status {process.returncode}: {stderr}")
    return process.stdout

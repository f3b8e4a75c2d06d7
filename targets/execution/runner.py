"""Runs a library through its runner executable: on this machine, under QEMU, or on a board over SSH."""

import io
import json
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np

from stridec.targets.artifact.manifest import Manifest
from stridec.targets.errors import Error, convert_os_errors
from stridec.targets.execution.device import Timing, create_unsupported_cpu_error
from stridec.targets.platforms import HOST

ProcessResult = subprocess.CompletedProcess[bytes]

UNSUPPORTED_CPU_STATUS = 3  # as in cpu/templates/runner.c.j2


class Executable(Protocol):
    """A runner executable and the files that it requires, as in a `Manifest`."""

    @property
    def runner(self) -> str: ...

    @property
    def runner_files(self) -> list[str]: ...


@dataclass(frozen=True)
class LocalHost:
    is_emulated: ClassVar = False

    def execute(self, directory: Path, manifest: Executable, arguments: Sequence[str], stdin: bytes) -> ProcessResult:
        return _run_process([str(directory / manifest.runner), *arguments], stdin)


@dataclass(frozen=True)
class Qemu:
    cpu: str  # one of QEMU's names, or "" for its default
    is_emulated: ClassVar = True

    def execute(self, directory: Path, manifest: Manifest, arguments: Sequence[str], stdin: bytes) -> ProcessResult:
        qemu = f"qemu-{manifest.architecture.removesuffix('v7a')}"
        if not shutil.which(qemu):
            raise Error(
                f"running a library for {manifest.target} here requires {qemu} (Debian's package is qemu-user); "
                "or run it on a board, at ssh://HOST"
            )
        cpu = ["-cpu", self.cpu] if self.cpu else []
        return _run_process([qemu, *cpu, str(directory / manifest.runner), *arguments], stdin)


@dataclass(frozen=True)
class Ssh:
    """Each call makes one connection, uploads the runner's files and the inputs, and deletes them on exit."""

    url: str
    is_emulated: ClassVar = False

    def execute(self, directory: Path, manifest: Executable, arguments: Sequence[str], stdin: bytes) -> ProcessResult:
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for file in manifest.runner_files:
                with (directory / file).open("rb") as stream:
                    tar.addfile(_create_tar_header(file, (directory / file).stat().st_size), stream)
            tar.addfile(_create_tar_header("inputs", len(stdin)), io.BytesIO(stdin))
        # The login shell is unknown and its start-up files may print, so use `sh` and an output marker.
        script = (
            'd=$(mktemp -d) || exit 1; trap \'rm -rf "$d"\' EXIT; trap "exit 1" HUP INT PIPE TERM; '
            f'cd "$d" && tar -xf - && echo {_OUTPUT_MARKER} && '
            f"{shlex.join([f'./{manifest.runner}', *arguments])} < inputs"
        )
        process = _run_process(["ssh", "-T", "--", self.url, shlex.join(["sh", "-c", script])], archive.getvalue())
        process.stdout = process.stdout.partition(f"{_OUTPUT_MARKER}\n".encode())[2]
        return process


def _create_tar_header(name: str, size: int) -> tarfile.TarInfo:
    """Return a header that plain `tar -x` extracts silently, since BusyBox's `tar -m` is a build option.

    The owner is root or the extracting user, and the time is in the past even on a board that has no clock.
    """
    header = tarfile.TarInfo(name)
    header.size, header.mode, header.mtime = size, 0o700, 1
    return header


_OUTPUT_MARKER = "stridec-output-follows"

RunLocation = LocalHost | Qemu | Ssh


def parse_location(text: str) -> RunLocation:
    scheme, _, rest = text.partition(":")
    if scheme == "qemu":
        return Qemu(rest)
    if scheme == "ssh" and rest.startswith("//") and rest.strip("/"):
        return Ssh(text)
    raise Error(f"cannot run on {text!r}: expected ssh://[USER@]HOST[:PORT], qemu or qemu:CPU")


def get_default_location(manifest: Manifest) -> RunLocation:
    return LocalHost() if manifest.architecture == HOST.get_architecture() else Qemu("")


class Runner:
    """A `Device` for the runner in `directory`."""

    def __init__(self, directory: Path, manifest: Manifest, location: RunLocation) -> None:
        self._directory, self._manifest, self._location = directory, manifest, location

    def get_initial_state(self) -> np.ndarray:
        assert self._manifest.state
        stdout = self._execute([], ["--repeat=0", *["-o", "-"] * (len(self._manifest.outputs) + 1)])
        return np.frombuffer(stdout, np.uint8)[len(stdout) - self._manifest.state.bytes :]

    def run(self, tensors: Sequence[np.ndarray]) -> None:
        outputs = tensors[len(self._manifest.inputs) :]
        stdout = self._execute(tensors, ["-o", "-"] * len(outputs))
        if len(stdout) != (expected := sum(output.nbytes for output in outputs)):
            raise Error(f"{self._manifest.runner} returned {len(stdout)} bytes instead of {expected}")
        stream = io.BytesIO(stdout)
        for output in outputs:
            output[...] = np.frombuffer(stream.read(output.nbytes), output.dtype).reshape(output.shape)

    def time(self, tensors: Sequence[np.ndarray], repeat: int, threads: int | None, steps: bool) -> Timing:
        if self._location.is_emulated:
            raise Error("timing under an emulator is not representative of the processor: use a board, at ssh://HOST")
        options = [f"--repeat={repeat}", *[f"--threads={threads}"] * bool(threads), *["--steps"] * steps]
        report = json.loads(self._execute(tensors, options))
        return Timing(report["runs"], report["steps"], report["threads"])

    def _execute(self, tensors: Sequence[np.ndarray], options: Sequence[str]) -> bytes:
        reads_outputs = self._manifest.state or self._manifest.accumulates
        inputs = tensors if reads_outputs else tensors[: len(self._manifest.inputs)]
        arguments = [*["-i", "-"] * len(inputs), *options]
        stdin = b"".join(array.tobytes() for array in inputs)
        process = self._location.execute(self._directory, self._manifest, arguments, stdin)
        if process.returncode == UNSUPPORTED_CPU_STATUS:
            raise create_unsupported_cpu_error(self._manifest)
        if process.returncode:
            raise Error(
                f"running {self._manifest.runner}, built for {self._manifest.architecture}, failed with "
                f"status {process.returncode}: {process.stderr.decode(errors='replace').strip()}"
            )
        return process.stdout


def _run_process(command: Sequence[str], stdin: bytes) -> ProcessResult:
    with convert_os_errors(f"cannot run {command[0]}"):
        return subprocess.run(command, input=stdin, capture_output=True)

"""Measurement executors: run a bundle locally, over SSH or on a Dask cluster, and return its output."""

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from stridec.driver.backend import AnyBackend
from stridec.targets.errors import Error
from stridec.targets.execution.runner import LocalHost, Ssh, parse_location
from stridec.tuning.measurement import worker_task
from stridec.tuning.measurement.bundle import Bundle

_DASK_SCHEMES = ("tcp", "tls")
_WORKER_TIMEOUT = 60  # seconds to wait for a cluster that has no workers


class MeasurementExecutor(Protocol):
    @property
    def machine_count(self) -> int: ...

    def measure(self, bundle: Bundle) -> Iterator[str]:
        """Yield each trial's output as soon as the trial finishes."""


@contextmanager
def open_executor(location: str | None, backend: AnyBackend) -> Iterator[MeasurementExecutor]:
    """Open an executor. `location` is "ssh://host", the address of a Dask scheduler, or None for this machine."""
    if location is None:
        if not backend.can_measure_locally:
            raise Error(
                f"kernels for {backend.target.name} cannot be timed on this machine: "
                "use `stridec tune` with --on ssh://HOST or --export DIR, and compile with its records"
            )
        yield SingleHostExecutor(LocalHost())
    elif location.partition("://")[0] in _DASK_SCHEMES:
        with _connect_client(location) as client:
            yield DaskExecutor(client)
    elif location.startswith("ssh://") and isinstance(ssh_host := parse_location(location), Ssh):
        yield SingleHostExecutor(ssh_host)
    else:
        raise Error(f"cannot tune on {location!r}: give ssh://[USER@]HOST[:PORT], or Dask's tcp://HOST:PORT")


def _decode_output(status: int, stdout: bytes, stderr: bytes) -> str:
    if status:
        raise Error(f"measurement failed with exit status {status}: {stderr.decode(errors='replace').strip()}")
    return stdout.decode(errors="replace")


@dataclass(frozen=True)
class SingleHostExecutor:
    host: LocalHost | Ssh
    machine_count: int = 1

    def measure(self, bundle: Bundle) -> Iterator[str]:
        for trial_index in range(bundle.trial_count):
            process = self.host.execute(bundle.directory, bundle, [str(trial_index)], b"")
            yield _decode_output(process.returncode, process.stdout, process.stderr)


@dataclass(frozen=True)
class DaskExecutor:
    """A trial is one task, so every comparison is made on one machine. Dask reruns those of a lost worker."""

    client: Any

    @property
    def machine_count(self) -> int:
        return max(1, len(self.client.nthreads()))

    def measure(self, bundle: Bundle) -> Iterator[str]:
        from distributed import KilledWorker, wait

        arguments = [{"trial_index": index} for index in range(bundle.trial_count)]
        pending = set(self.client.map(create_worker_task(bundle), arguments, pure=False))
        while pending:
            try:
                with self.client.as_current():  # `wait` takes no client, and this one is not the default
                    done, pending = wait(pending, timeout=_WORKER_TIMEOUT, return_when="FIRST_COMPLETED")
                yield from (_decode_output(*future.result()) for future in done)
            except TimeoutError:
                if not self.client.nthreads():
                    raise Error(f"the Dask cluster has had no workers for {_WORKER_TIMEOUT} seconds") from None
            except (CancelledError, KilledWorker, OSError) as error:
                raise Error(f"the Dask cluster could not run a trial: {error}") from error


def _connect_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise Error("tuning on a Dask cluster requires the extra: pip install 'stridec[fleet]'") from None
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise Error(f"cannot reach the Dask scheduler at {address}: {error}") from error


def create_worker_task(bundle: Bundle) -> Callable[[dict[str, int]], tuple[int, bytes, bytes]]:
    """Return a callable that runs one trial, given `{"trial_index": index}`.

    It pickles as the built-in `eval`, source text and bytes. A function of stridec's would need stridec on the
    worker, and a closure would be sent as bytecode, which crashes any other minor version of Python.
    """
    namespace = {
        "source": inspect.getsource(worker_task),
        "script": bundle.runner,
        "files": {name: (bundle.directory / name).read_bytes() for name in bundle.runner_files},
    }
    return partial(eval, "exec(source, globals()) or run_trial(script, files, trial_index)", namespace)

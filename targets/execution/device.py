"""The interface for running a library: in this process, under an emulator or on a board."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from stridec.targets.artifact.manifest import Manifest
from stridec.targets.errors import Error

UNSUPPORTED_CPU, BAD_INDEX = 1, 3  # as in cpu/templates/stridec.h


@dataclass(frozen=True)
class Timing:
    """Seconds, one entry for each run."""

    runs: list[float]
    steps: list[list[float]]  # [run][step], if steps were timed
    threads: int


class Device(Protocol):
    """`tensors` are the inputs, the outputs and any state: contiguous, aligned and matching the manifest."""

    def get_initial_state(self) -> np.ndarray:
        """Return a training step's initial state, as bytes."""

    def run(self, tensors: Sequence[np.ndarray]) -> None: ...

    def time(self, tensors: Sequence[np.ndarray], repeat: int, threads: int | None, steps: bool) -> Timing: ...


def create_unsupported_cpu_error(manifest: Manifest) -> Error:
    features = ", ".join(manifest.features)
    return Error(f"this processor cannot run a library compiled for {manifest.target}, which needs {features}")

"""The parameters and optimizer statistics that a training step updates."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from stridec.targets.artifact.program import State
from stridec.targets.errors import Error
from stridec.targets.execution import memory


class LiveState:
    """The state block in host memory. It is allocated on first use and never moves, so views of it stay valid."""

    def __init__(self) -> None:
        self._block: np.ndarray | None = None
        self.lock = threading.RLock()  # steps update the block in place, so they run one at a time

    def get_block(self, get_initial: Callable[[], np.ndarray]) -> np.ndarray:
        with self.lock:
            if self._block is None:
                values = get_initial()
                self._block = memory.allocate_long_lived(len(values))
                self._block[:] = values
            return self._block


def view_parameters(state: State, block: np.ndarray) -> dict[str, np.ndarray]:
    return {
        name: block[entry.byte_range].view(entry.spec.dtype).reshape(entry.spec.shape)
        for entry in state.entries
        if entry.is_parameter
        for name in (entry.spec.name, *entry.aliases)
    }


def view_checkpoint(value: Any) -> np.ndarray:
    array = np.frombuffer(value, "uint8") if isinstance(value, bytes) else np.asarray(value)
    if array.dtype != "uint8" or array.ndim != 1:
        raise Error(f"a checkpoint must be bytes or a vector of uint8, not {array.dtype} {array.shape}")
    return array

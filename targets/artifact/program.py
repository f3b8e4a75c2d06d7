"""A compiled network without its machine code: the tensors, the weights and the sequence of kernel calls."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

ALIGNMENT = 64


def align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class TensorSpec:
    """A dense, row-major tensor that the caller owns."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # bool has none
        return self.elements * (int(bits[0]) // 8 if bits else 1)


@dataclass(frozen=True)
class Address:
    """The location of a kernel argument. `position` is an input or output index, or a byte offset into `space`."""

    space: Literal["input", "output", "weights", "workspace", "state"]
    position: int


@dataclass(frozen=True)
class Step:
    """Calls `int32_t function(arguments..., void *scratch, int32_t task)` for each task in `range(tasks)`.

    Tasks are independent: results are bitwise identical for any assignment to threads. Each thread passes
    its own scratch buffer. All tasks of a step finish before the next step starts.
    """

    label: str  # the user's tensor name: arbitrary text
    function: str  # shared by steps with identical kernels
    arguments: tuple[Address, ...]
    tasks: int
    scratch: int = 0  # thread t's is at `scratch + t * scratch_bytes` in the workspace; t < min(threads, tasks)
    scratch_bytes: int = 0
    details: tuple[str, str] = ("", "")  # its shape and algorithm, for people


@dataclass(frozen=True)
class StateTensor:
    spec: TensorSpec
    offset: int  # in the state, a multiple of ALIGNMENT
    key: str  # unique in a checkpoint, even if the model has duplicate tensor names
    is_parameter: bool  # false for optimizer and random generator state
    aliases: tuple[str, ...] = ()  # the other names of a tied parameter

    @property
    def byte_range(self) -> slice:
        return slice(self.offset, self.offset + self.spec.bytes)


@dataclass(frozen=True)
class State:
    """The block, owned by the caller, that a training step updates: its tensors, then a descriptor of them.

    A program that has one takes the learning rate as its last input, and returns the loss as its first output.
    """

    entries: tuple[StateTensor, ...]
    bytes: int
    unversioned_bytes: int  # a checkpoint of 0.1.0, which has no descriptor, is this prefix of the block
    learning_rate: float  # the default
    initial_offset: int  # the offset in the weights of the concatenated `initial_ranges`
    initial_ranges: tuple[tuple[int, int], ...] = ()  # offset and size in the block; the rest is zero-initialized

    @property
    def tensors(self) -> list[tuple[TensorSpec, int]]:
        """Each tensor with its offset, for a kernel that reads the state."""
        return [(entry.spec, entry.offset) for entry in self.entries]

    def get_initial_copies(self) -> list[tuple[int, int, int]]:
        """Return the offset in the weights, the offset in the block and the size of each initial range."""
        sources = accumulate((size for _, size in self.initial_ranges), initial=self.initial_offset)
        return [(source, *target) for source, target in zip(sources, self.initial_ranges, strict=False)]


@dataclass(frozen=True)
class Checks:
    """Conditions on run-time values, such as indices. If one fails, a run changes no state and returns an error."""

    messages: tuple[str, ...]
    status_offset: int  # of an int32 in the workspace: the 1-based number of the first check that failed, or 0
    step: int  # the index of the step that writes the status


@dataclass(frozen=True)
class Preprocessing:
    """An input takes pixels of `dtype` and `layout`, and the model receives `(pixel - mean) / std`."""

    dtype: str
    layout: str
    mean: tuple[float, ...]  # one value, or one for each channel
    std: tuple[float, ...]


@dataclass(frozen=True)
class CompileSettings:
    """The keywords of `stridec.compile` that determine, with the model, which function the library computes."""

    shapes: dict[str, tuple[int, ...]]
    inputs: dict[str, Preprocessing]
    outputs: tuple[str, ...]  # empty if the graph was not cut
    precision: str


@dataclass(frozen=True)
class Program:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    steps: tuple[Step, ...]
    weights: bytes | memoryview  # must be loaded at a multiple of ALIGNMENT
    workspace_bytes: int
    threads: int
    state: State | None = None
    accumulates: bool = False  # results are added to the outputs' existing values
    settings: CompileSettings | None = None  # None unless it comes from `stridec.compile`
    checks: Checks | None = None

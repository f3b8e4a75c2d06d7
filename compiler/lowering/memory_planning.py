"""Assigns each tensor an address: weights in order of use, intermediates in one shared workspace."""

from collections.abc import Mapping
from dataclasses import dataclass

import networkx as nx
import numpy as np

from stridec.lowering.scheduling import Schedule
from stridec.schedules.ir import Tensor
from stridec.targets.artifact.program import ALIGNMENT, Address, align_size
from stridec.targets.dtype import DType
from stridec.targets.execution.memory import copy_in_parallel

_MAX_DEDUPLICATED_BYTES = 1 << 18  # equal constants up to this size, such as offset tables, are stored once


@dataclass(frozen=True)
class Block:
    """A range of the workspace, live from `first_call` to `last_call` inclusive."""

    tensor: Tensor
    offset: int
    first_call: int
    last_call: int
    is_scratch: bool


@dataclass(frozen=True)
class MemoryPlan:
    addresses: dict[Tensor, Address]
    weights: memoryview
    scratch: list[int]  # each call's offset in the workspace
    workspace_bytes: int
    live_bytes: int  # the peak size of the live tensors, a lower bound for any plan
    blocks: list[Block]


def plan_memory(schedule: Schedule, external: Mapping[Tensor, Address], scratch_bytes: Mapping[str, int]) -> MemoryPlan:
    """`external` has the addresses of the caller's tensors. `scratch_bytes` is by function, for all its threads."""
    offsets, weights = _pack_weights(schedule.constants)
    addresses = {**external, **{tensor: Address("weights", offset) for tensor, offset in offsets.items()}}

    lifetimes: dict[Tensor, tuple[int, int]] = {}
    scratch, live = [], np.zeros(len(schedule.calls) + 1, "int64")
    for call_index, call in enumerate(schedule.calls):
        for tensor in call.arguments:
            if tensor not in addresses:
                lifetimes[tensor] = lifetimes.get(tensor, (call_index, call_index))[0], call_index
        assert scratch_bytes[call.function] % ALIGNMENT == 0
        scratch.append(Tensor("scratch", (scratch_bytes[call.function],), DType.UINT8))
        lifetimes[scratch[-1]] = call_index, call_index
    if status := schedule.graph.status:  # the caller reads it after the run
        lifetimes[status] = lifetimes[status][0], len(schedule.calls)
    offsets = _assign_workspace_offsets(lifetimes)
    addresses |= {tensor: Address("workspace", offset) for tensor, offset in offsets.items()}

    scratch_tensors = set(scratch)
    for tensor in lifetimes.keys() - scratch_tensors:
        first, last = lifetimes[tensor]
        live[first : last + 1] += tensor.nbytes
    size = max((offset + align_size(tensor.nbytes) for tensor, offset in offsets.items()), default=0)
    blocks = [
        Block(tensor, offset, *lifetimes[tensor], tensor in scratch_tensors)
        for tensor, offset in offsets.items()
        if tensor.size
    ]
    return MemoryPlan(addresses, weights, [offsets[tensor] for tensor in scratch], size, int(live.max()), blocks)


def assign_weight_offsets(constants: Mapping[Tensor, np.ndarray]) -> tuple[dict[Tensor, int], int]:
    """Return each constant's offset in the stored weights, and their total size in bytes."""
    offsets, size = {}, 0
    offsets_by_content: dict[bytes | Tensor, int] = {}
    for tensor, value in constants.items():
        content = value.tobytes() if tensor.nbytes <= _MAX_DEDUPLICATED_BYTES else tensor
        if content not in offsets_by_content:
            offsets_by_content[content], size = size, size + align_size(tensor.nbytes)
        offsets[tensor] = offsets_by_content[content]
    return offsets, size


def _pack_weights(constants: Mapping[Tensor, np.ndarray]) -> tuple[dict[Tensor, int], memoryview]:
    offsets, size = assign_weight_offsets(constants)
    weights = np.zeros(size, "uint8")
    for tensor, offset in offsets.items():
        copy_in_parallel(weights[offset : offset + tensor.nbytes], constants[tensor].reshape(-1).view("uint8"))
    return offsets, weights.data.toreadonly()


def _assign_workspace_offsets(lifetimes: Mapping[Tensor, tuple[int, int]]) -> dict[Tensor, int]:
    """Allocate in descending order of size, each tensor in the lowest gap between those with overlapping lifetimes."""
    interference = nx.empty_graph(lifetimes)
    live: list[Tensor] = []
    for tensor, (first, _) in lifetimes.items():
        live = [other for other in live if lifetimes[other][1] >= first]
        interference.add_edges_from((tensor, other) for other in live)
        live.append(tensor)

    offsets: dict[Tensor, int] = {}
    for tensor in sorted(lifetimes, key=lambda tensor: -tensor.nbytes):
        offset = 0
        for start, size in sorted((offsets[other], other.nbytes) for other in interference[tensor] if other in offsets):
            if offset + tensor.nbytes <= start:
                break
            offset = max(offset, start + align_size(size))
        offsets[tensor] = offset
    return offsets

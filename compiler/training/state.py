"""Gathers the tensors that a step overwrites into one block of the caller's memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from stridec.frontends.te.graph_builder import make_unique_names
from stridec.runtime.module import Module
from stridec.schedules.ir import Tensor
from stridec.schedules.ir.graph import Graph
from stridec.targets.artifact.checkpoint import encode_descriptor, set_initial_state
from stridec.targets.artifact.program import Address, State, StateTensor, align_size
from stridec.training.networks import TrainingNetwork
from stridec.training.random import COUNTER_NAME


@dataclass(frozen=True)
class StateEntry:
    key: str
    initial: np.ndarray | None  # a parameter's or a buffer's value; the other tensors start as zeros
    aliases: tuple[str, ...]
    is_unversioned: bool  # whether a checkpoint of 0.1.0 has it


def order_state(
    step: Graph, owners: Mapping[Tensor, Tensor], forward: Graph, network: TrainingNetwork
) -> tuple[Graph, list[StateEntry]]:
    """Order the outputs that replace the state so that a checkpoint of 0.1.0 is a prefix, and describe each."""
    state = set(step.aliases.values())
    by_first_use = list(dict.fromkeys(t for stage in step.stages for t in stage.inputs if t in state))
    keys = dict(zip(by_first_use, make_unique_names([tensor.name for tensor in by_first_use]), strict=True))

    def describe_entry(tensor: Tensor) -> StateEntry:
        owner = owners.get(tensor, tensor)
        is_constant = owner in forward.constants
        is_unversioned = network.is_unversioned(owner.name) if is_constant else tensor.name != COUNTER_NAME
        aliases = network.aliases.get(tensor.name, ())
        return StateEntry(keys.get(tensor, tensor.name), forward.constants.get(tensor), aliases, is_unversioned)

    entries = {new: describe_entry(old) for new, old in step.aliases.items()}
    ordered = sorted(entries, key=lambda new: not entries[new].is_unversioned)
    outputs = (step.outputs[0], *ordered, *filter(None, [step.status]))
    return replace(step, outputs=outputs), [entries[new] for new in ordered]


def attach_state(module: Module, entries: Sequence[StateEntry], learning_rate: float) -> Module:
    """Move every output after the loss into the state. `entries` has one for each."""
    program = module.program
    loss, *specs = program.outputs
    names = make_unique_names([spec.name for spec in specs])
    offsets = list(accumulate((align_size(spec.bytes) for spec in specs), initial=0))
    tensors = tuple(
        StateTensor(replace(spec, name=name), offset, entry.key, entry.initial is not None, entry.aliases)
        for spec, name, offset, entry in zip(specs, names, offsets, entries, strict=False)
    )
    block = np.concatenate([np.zeros(offsets[-1], "uint8"), np.frombuffer(encode_descriptor(tensors), "uint8")])
    for tensor, entry in zip(tensors, entries, strict=True):
        if entry.initial is not None:
            block[tensor.byte_range] = entry.initial.reshape(-1).view("uint8")

    addresses = {Address("output", index): Address("state", tensor.offset) for index, tensor in enumerate(tensors, 1)}
    steps = [replace(step, arguments=tuple(addresses.get(a, a) for a in step.arguments)) for step in program.steps]
    unversioned_bytes = offsets[sum(entry.is_unversioned for entry in entries)]
    state = State(tensors, len(block), unversioned_bytes, float(learning_rate), len(program.weights))
    program = set_initial_state(replace(program, outputs=(loss,), steps=tuple(steps), state=state), block)
    return type(module)(program, module.code, module.target, module.report)

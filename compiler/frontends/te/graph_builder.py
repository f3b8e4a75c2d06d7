"""Validates the arguments of `build` and converts them to a `Graph`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import te

from stridec.frontends.te.reader import TensorMap, read_stages
from stridec.lowering.algorithm_selection import Request
from stridec.ops.checks import Check, declare_status
from stridec.schedules.ir import Tensor, define_stage
from stridec.schedules.ir.graph import Graph
from stridec.targets.errors import Error


def as_tensors(parameter: str, argument: Any) -> list[te.Tensor]:
    tensors = list(argument) if isinstance(argument, Sequence) else [argument]
    for tensor in tensors:
        if not isinstance(tensor, te.Tensor):
            raise Error(f"{parameter} must be te.Tensors; got {type(tensor).__name__}")
    return tensors


def make_unique_names(names: Sequence[str]) -> list[str]:
    """Return `names` with a numeric suffix on each duplicate."""
    used, unique, repeats = set(names), [], Counter[str]()
    for name in names:
        suffixed = name
        while repeats[name] and suffixed in used:
            suffixed = f"{name}_{repeats[name]}"
            repeats[name] += 1
        repeats[name] = repeats[name] or 1
        used.add(suffixed)
        unique.append(suffixed)
    return unique


@dataclass(frozen=True)
class TranslatedGraph:
    graph: Graph
    tensors: TensorMap

    @classmethod
    def from_te(
        cls,
        inputs: Mapping[str, te.Tensor],
        outputs: Mapping[str, te.Tensor],
        constants: Mapping[te.Tensor, Any],
        checks: Sequence[Check] = (),
    ) -> TranslatedGraph:
        if not outputs:
            raise Error("there are no outputs to compute")
        if not isinstance(constants, Mapping):
            raise Error(f"constants must be a dict from placeholders to arrays, not {type(constants).__name__}")
        placeholders = [*inputs.values(), *as_tensors("the keys of constants", list(constants))]
        for tensor in placeholders:
            if not isinstance(tensor.op, te.PlaceholderOp):
                raise Error(f"'{tensor.name}' is computed; inputs and constants must be placeholders")
        for op, count in Counter(tensor.op for tensor in placeholders).items():
            if count > 1:
                raise Error(f"'{op.name}' is given {count} times among the inputs and constants")

        results = list(outputs.items())
        status = [("status", declare_status(checks))] if checks else []  # first, so that a failing run ends early
        stages, tensors = read_stages([*placeholders, *(tensor for _, tensor in status + results)], inputs)
        defined = {*(tensors[tensor] for tensor in placeholders), *(stage.output for stage in stages)}
        for tensor in tensors.values():
            if tensor not in defined:
                raise Error(f"the outputs read '{tensor.name}', which is neither an input nor a constant")

        # Each output is a copy, since it may alias an input or another output. Fusion removes redundant copies.
        copies = []
        for name, tensor in results + status:
            axes = tensors[tensor].create_axes()
            copies.append(define_stage(name, axes, tensors[tensor][*axes]))
        values = {tensors[tensor]: _validate_constant(tensors[tensor], value) for tensor, value in constants.items()}
        graph = Graph(tuple(tensors[t] for t in inputs.values()), tuple(copy.output for copy in copies), values, ())
        if checks:
            graph = replace(graph, status=copies[-1].output, check_messages=tuple(check.message for check in checks))
            stages.insert(1 + [stage.output for stage in stages].index(tensors[status[0][1]]), copies.pop())
        return cls(graph.with_stages([*stages, *copies]), tensors)

    def resolve_overrides(self, choices: Mapping[Any, Any]) -> dict[Tensor, Request]:
        return {self.find_tensor(key): Request.from_override(override) for key, override in choices.items()}

    def find_tensor(self, key: te.Tensor | str) -> Tensor:
        """Return the IR tensor for `key`: a TE tensor, or a name, which selects the last tensor of that name."""
        named = {tensor.name: tensor for tensor in (*self.tensors.values(), *self.graph.outputs)}
        found = self.tensors.get(key) if isinstance(key, te.Tensor) else named.get(key)
        if found is None:
            raise Error(f"choices names {getattr(key, 'name', key)!r}, which is not a tensor of this computation")
        return found


def _validate_constant(tensor: Tensor, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.shape != tensor.shape:
        raise Error(f"the constant '{tensor.name}' has shape {array.shape}, but its placeholder has {tensor.shape}")
    is_mismatched_array = isinstance(value, np.ndarray) and array.dtype.name != tensor.dtype
    if is_mismatched_array or not np.can_cast(array.dtype, tensor.dtype, "same_kind"):
        raise Error(f"the constant '{tensor.name}' has type {array.dtype}, but its placeholder has {tensor.dtype}")
    return np.asarray(array, tensor.dtype, order="C")

"""The registry of ONNX operators, and the binding of a node's inputs and attributes to a converter's parameters.

Positional parameters take the node's inputs, and attributes are passed by keyword. So one parameter serves both
an attribute and the input that replaced it in a later opset. The annotation selects the argument's type:

    te.Tensor                           a tensor expression
    Value, list[Value]                  a tensor or a `Constant`, unconverted; a sequence of them
    np.ndarray, Ints, Floats, int, ...  its elements, which must be known at compile time

A parameter `node: Node` receives the context.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from types import UnionType
from typing import Any, TypeAliasType, get_args

import numpy as np
import onnx
from tvm import te

from stridec.frontends.onnx.values import Constant, Value
from stridec.ops.checks import Check, check_range
from stridec.ops.stages import Shape
from stridec.targets.errors import Error

Ints = list[int]
Floats = list[float]

_CONVERTERS: dict[Any, Callable[[np.ndarray], Any]] = {
    np.ndarray: lambda array: array,
    Ints: lambda array: [int(n) for n in array.ravel()],
    Floats: lambda array: [float(n) for n in array.ravel()],
    int: lambda array: int(array.item()),
    float: lambda array: array.item(),
}


class ConstantRequiredError(Error):
    """A shape depends on the elements of a tensor that is computed at run time."""

    def __init__(self, parameter: str, tensor: te.Tensor) -> None:
        super().__init__(f"its input {parameter!r} must be known at compile time, but depends on the data")
        self.tensor = tensor


@dataclass(frozen=True)
class Node:
    """The context that a converter receives in addition to its inputs and attributes."""

    opset: int
    output_count: int  # up to the last one that has a name
    to_tensor: Callable[[Value], te.Tensor]
    count_nodes: Callable[[int], None]  # counts unrolled steps against the limit on nodes
    reserve_bytes: Callable[[Shape, str], None]  # counts a constant against the byte limit, before its allocation
    import_subgraph: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]  # imports a subgraph, given its inputs
    label: str  # for error messages
    checks: list[Check]  # of the whole model, in node order
    is_training: bool  # imported for a training step; only those have random numbers

    def require_range(self, indices: te.Tensor, low: int, high: int, subject: str = "an index") -> None:
        """Make a run fail unless `low <= index <= high` for all `indices`."""
        self.checks.append(check_range(indices, low, high, f"{self.label}: {subject}"))

    def declare_table(self, name: str, array: np.ndarray) -> te.Tensor:
        return self.to_tensor(Constant.from_array(name, array))


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    family: str  # `family` and `remark` are for the table in docs/operators.md
    remark: str

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @cached_property
    def declares_stages(self) -> bool:
        """Whether it takes tensor expressions. Otherwise it handles shapes and constants directly, without folding."""
        return any(te.Tensor in _get_types(p) and Constant not in _get_types(p) for p in self.parameters.values())

    def requires_value(self, input_index: int) -> bool:
        """Return whether the input at `input_index` must be a compile-time constant."""
        positional = [p for p in self.parameters.values() if p.kind < p.KEYWORD_ONLY]
        return bool(positional) and _get_types(positional[min(input_index, len(positional) - 1)])[0] in _CONVERTERS

    def __call__(self, node: Node, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        positional = [p for p in self.parameters.values() if p.kind < p.KEYWORD_ONLY]
        keywords = attributes | ({"node": node} if "node" in self.parameters else {})
        has_var_keyword = any(p.kind == p.VAR_KEYWORD for p in self.parameters.values())
        if not has_var_keyword and (unknown := sorted(keywords.keys() - self.parameters.keys())):
            raise Error(f"the attribute {unknown[0]!r} is not supported")
        if positional and positional[-1].kind == inspect.Parameter.VAR_POSITIONAL:
            bindings = zip(chain(positional, repeat(positional[-1])), inputs, strict=False)
            return self.function(*(None if v is None else _convert_input(node, p, v) for p, v in bindings), **keywords)
        if len(inputs) > len(positional):
            raise Error(f"it has {len(inputs)} inputs, of which only {len(positional)} are supported")
        provided = [(p, value) for p, value in zip(positional, inputs, strict=False) if value is not None]
        return self.function(**keywords, **{p.name: _convert_input(node, p, value) for p, value in provided})


OPERATORS: dict[str, Operator] = {}


def operator[Function: Callable[..., Any]](*names: str, remark: str = "") -> Callable[[Function], Function]:
    family = sys._getframe(1).f_globals["__name__"].rpartition(".")[2]  # the calling module

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, family, remark)))
        return function

    return register


def lookup_option[Choice](attribute: str, value: str, choices: Mapping[str, Choice]) -> Choice:
    if value not in choices:
        raise Error(f"{attribute} must be one of {', '.join(choices)}, not {value!r}")
    return choices[value]


def _get_types(parameter: inspect.Parameter) -> tuple[Any, ...]:
    return _expand_union(parameter.annotation)


def _expand_union(annotation: Any) -> tuple[Any, ...]:
    if isinstance(annotation, TypeAliasType):
        return _expand_union(annotation.__value__)
    if isinstance(annotation, UnionType):
        return tuple(member for argument in get_args(annotation) for member in _expand_union(argument))
    return (annotation,)


def _convert_input(node: Node, parameter: inspect.Parameter, value: Any) -> Any:
    types = _get_types(parameter)
    if isinstance(value, list):
        if list[Value] not in types:
            raise Error(f"its input {parameter.name!r} must be a tensor, not a sequence")
        return value
    if Constant in types:
        return value
    if te.Tensor in types:
        return node.to_tensor(value)
    if types[0] not in _CONVERTERS:
        raise Error(f"its input {parameter.name!r} must be a sequence, not a tensor")
    if not isinstance(value, Constant):
        raise ConstantRequiredError(parameter.name, value)
    return _CONVERTERS[types[0]](value.array)

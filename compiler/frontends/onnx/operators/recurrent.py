"""Recurrent layers, unrolled over the sequence. The inputs of all steps are projected in one product."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.movement import squeeze, unsqueeze
from stridec.frontends.onnx.registry import OPERATORS, Floats, Node, lookup_option, operator
from stridec.ops.elementwise import const_like, elementwise, full, select
from stridec.ops.movement import slice_axes
from stridec.ops.stages import get_shape, require_float_dtype, require_shape
from stridec.targets.errors import Error

Activation = Callable[[te.Tensor], te.Tensor]
State = tuple[te.Tensor, ...]  # the hidden state comes first

NODES_PER_STEP = 10
_UNROLL_REMARK = "unrolled"


@dataclass(frozen=True)
class Direction:
    """One direction of a layer."""

    index: int
    weights: te.Tensor  # [gates * hidden, hidden]
    bias: te.Tensor | None
    activations: Sequence[Activation]

    def compute_gates(self, projected: te.Tensor, hidden: te.Tensor) -> te.Tensor:
        return _add(ops.dense(hidden, self.weights, self.bias), projected)


def _add(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return elementwise("add", lambda u, v: u + v, a, b)


def _multiply(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return elementwise("multiply", lambda u, v: u * v, a, b)


def _get_row(x: te.Tensor, index: int) -> te.Tensor:
    return squeeze(slice_axes(x, {0: range(index, index + 1)}), [0])


def _split_evenly(x: te.Tensor, count: int, axis: int = -1) -> list[te.Tensor]:
    return ops.split(x, [get_shape(x)[axis] // count] * count, axis)


def _make_activations(
    node: Node, names: Sequence[str], alphas: Floats, betas: Floats, clip: float | None
) -> Iterator[Activation]:
    """Return the named activations. Each consumes one of `alphas` and one of `betas` if it has that parameter."""
    remaining = {"alpha": list(alphas), "beta": list(betas)}
    types = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")

    def make_activation(name: str) -> Activation:
        function = lookup_option("an activation", name.lower(), {op.lower(): OPERATORS[op] for op in types})
        attributes = {key: values.pop(0) for key, values in remaining.items() if values and key in function.parameters}
        return lambda x: function(node, [x if clip is None else ops.clip(x, -clip, clip)], attributes)

    return map(make_activation, names)


def _unroll_layer(
    cell: Callable[[Direction, te.Tensor, State], State],
    gate_count: int,
    defaults: Sequence[str],
    inputs: Sequence[te.Tensor | None],
    initial: Sequence[te.Tensor | None],
    *,
    node: Node,
    activations: Sequence[str] = (),
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[te.Tensor, ...]:
    def to_time_major(x: te.Tensor) -> te.Tensor:
        return ops.transpose(x, (1, 0, 2)) if layout else x

    x, w, r, b, lengths = inputs
    dtype = require_float_dtype("a recurrent layer", x, w, r, b, *initial)
    x = to_time_major(x)
    (steps, batch, features), hidden = get_shape(x), hidden_size or get_shape(r)[-1]
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards = lookup_option("direction", direction, directions)
    count, width = len(backwards), gate_count * hidden
    states = [full((count, batch, hidden), np.zeros((), dtype)) if s is None else to_time_major(s) for s in initial]
    expected = {"W": (w, (count, width, features)), "R": (r, (count, width, hidden)), "B": (b, (count, 2 * width))}
    for name, (tensor, shape) in (expected | {"sequence_lens": (lengths, (batch,))}).items():
        require_shape(name, tensor, shape)
    for initial_state in states:
        require_shape("an initial state", initial_state, (count, batch, hidden))
    if lengths is not None:
        node.require_range(lengths, 0, steps, "a sequence length")
    node.count_nodes(steps * count * NODES_PER_STEP)
    names = activations or [*defaults] * count
    functions = list(_make_activations(node, names, activation_alpha or [], activation_beta or [], clip))

    def mask_step(t: int, new: te.Tensor, old: te.Tensor) -> te.Tensor:
        if lengths is None:
            return new
        limits = unsqueeze(lengths, [1])
        return elementwise("mask", lambda n, u, v: select(n > const_like(n, t), u, v), limits, new, old)

    def run_direction(index: int, backward: bool) -> tuple[te.Tensor, ...]:
        input_bias, hidden_bias = (None, None) if b is None else _split_evenly(_get_row(b, index), 2)
        layer = Direction(index, _get_row(r, index), hidden_bias, functions[index * len(defaults) :])
        projected, zeros = ops.dense(x, _get_row(w, index), input_bias), full((), np.zeros((), dtype))
        state, outputs = tuple(_get_row(initial_state, index) for initial_state in states), {}
        for t in range(steps)[:: -1 if backward else 1]:
            next_state = cell(layer, _get_row(projected, t), state)
            state = tuple(mask_step(t, new, old) for new, old in zip(next_state, state, strict=True))
            outputs[t] = unsqueeze(mask_step(t, next_state[0], zeros), [0, 1])
        return ops.concat([outputs[t] for t in range(steps)], 0), *(unsqueeze(s, [0]) for s in state)

    y, *finals = zip(*(run_direction(index, backward) for index, backward in enumerate(backwards)), strict=True)
    sequence = ops.transpose(ops.concat(y, 1), (2, 0, 1, 3)) if layout else ops.concat(y, 1)
    return sequence, *(to_time_major(ops.concat(final, 0)) for final in finals)


@operator("RNN", remark=_UNROLL_REMARK)
def rnn(*inputs: te.Tensor, node: Node, **attributes: Any) -> tuple[te.Tensor, ...]:
    def cell(layer: Direction, projected: te.Tensor, state: State) -> State:
        return (layer.activations[0](layer.compute_gates(projected, state[0])),)

    operands = [*inputs, None, None, None]
    return _unroll_layer(cell, 1, ["Tanh"], operands[:5], operands[5:6], node=node, **attributes)


@operator("GRU", remark=_UNROLL_REMARK)
def gru(*inputs: te.Tensor, linear_before_reset: int = 0, node: Node, **attributes: Any) -> tuple[te.Tensor, ...]:
    def cell(layer: Direction, projected: te.Tensor, state: State) -> State:
        (hidden,), (gate, activate, *_) = state, layer.activations
        x_terms, h_terms = (_split_evenly(projected, 3), _split_evenly(ops.dense(hidden, layer.weights, layer.bias), 3))
        update, reset = (gate(_add(x_terms[n], h_terms[n])) for n in range(2))
        if linear_before_reset:
            h_term = _multiply(reset, h_terms[2])
        else:
            bias = None if layer.bias is None else _split_evenly(layer.bias, 3)[2]
            h_term = ops.dense(_multiply(reset, hidden), _split_evenly(layer.weights, 3, axis=0)[2], bias)
        candidate = activate(_add(x_terms[2], h_term))
        return (elementwise("hidden", lambda z, new, old: (1 - z) * new + z * old, update, candidate, hidden),)

    operands = [*inputs, None, None, None]
    return _unroll_layer(cell, 3, ["Sigmoid", "Tanh"], operands[:5], operands[5:6], node=node, **attributes)


@operator("LSTM", remark=_UNROLL_REMARK)
def lstm(*inputs: te.Tensor, input_forget: int = 0, node: Node, **attributes: Any) -> tuple[te.Tensor, ...]:
    operands = [*inputs, None, None, None, None, None]
    peepholes = operands[7]
    if input_forget:
        raise Error("input_forget is not supported")

    def cell(layer: Direction, projected: te.Tensor, state: State) -> State:
        (hidden, memory), (gate, activate_in, activate_out, *_) = state, layer.activations
        sums = _split_evenly(layer.compute_gates(projected, hidden), 4)  # input, output, forget, candidate

        def get_gate(n: int, cell_state: te.Tensor) -> te.Tensor:
            if peepholes is None:
                return gate(sums[n])
            return gate(_add(sums[n], _multiply(_split_evenly(_get_row(peepholes, layer.index), 3)[n], cell_state)))

        memory = _add(_multiply(get_gate(2, memory), memory), _multiply(get_gate(0, memory), activate_in(sums[3])))
        return _multiply(get_gate(1, memory), activate_out(memory)), memory

    return _unroll_layer(cell, 4, ["Sigmoid", "Tanh", "Tanh"], operands[:5], operands[5:7], node=node, **attributes)

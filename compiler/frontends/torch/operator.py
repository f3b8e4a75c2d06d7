"""A tensor expression and its gradients as a PyTorch operator, with zero-copy inputs and outputs."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from tvm import te

from stridec.api import build
from stridec.autodiff import grad
from stridec.frontends.te.reader import read_stages
from stridec.frontends.te.writer import write_stages
from stridec.ops.stages import declare_stage, find_placeholders, get_dtype, get_shape, is_float
from stridec.runtime.module import Module
from stridec.targets.errors import Error


class TorchOperator:
    """Call it with CPU tensors. It compiles a backward kernel for each set of inputs that needs gradients.

    That kernel is such an operator too, so gradients of any order work.
    """

    def __init__(self, inputs: Sequence[te.Tensor], outputs: te.Tensor | Sequence[te.Tensor], **options: Any) -> None:
        self.inputs, self.options = list(inputs), options
        self.outputs = list(outputs) if isinstance(outputs, Sequence) else [outputs]
        self._backward: dict[tuple[bool, ...], tuple[TorchOperator, list[int]]] = {}

    @cached_property
    def module(self) -> Module:
        return build(self.inputs, self.outputs, **self.options)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        for tensor in tensors:
            if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
                raise Error(f"expected a torch.Tensor on the CPU, got {getattr(tensor, 'device', type(tensor))}")
        results = _AutogradFunction.apply(self, *tensors)
        return results[0] if len(results) == 1 else results

    def run(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        results = [torch.empty(get_shape(y), dtype=getattr(torch, get_dtype(y))) for y in self.outputs]
        self.module(*(tensor.detach() for tensor in tensors), out=results)
        return tuple(results)

    def backward(self, needed: tuple[bool, ...]) -> tuple[TorchOperator, list[int]]:
        """Return the operator for the `needed` gradients, and the indices of the inputs and outputs that it reads.

        That operator takes those tensors, followed by the gradient of each floating-point output.
        """
        if needed not in self._backward:
            sources, outputs = list(compress(self.inputs, needed)), list(filter(is_float, self.outputs))
            output_grads = [_declare_placeholder(y, f"d{y.name}") for y in outputs]
            partials = [grad(y, sources, output_grad) for y, output_grad in zip(outputs, output_grads, strict=True)]
            saved_outputs = [_declare_placeholder(y, y.name) for y in self.outputs]
            totals = [_sum_tensors(terms) for terms in zip(*partials, strict=True)]
            gradients = _replace_tensors(totals, self.outputs, saved_outputs)
            used, candidates = find_placeholders(gradients), [*self.inputs, *saved_outputs]
            saved = [index for index, x in enumerate(candidates) if x.op in used]
            inputs = [*(candidates[index] for index in saved), *output_grads]
            self._backward[needed] = TorchOperator(inputs, gradients, **self.options), saved
        return self._backward[needed]


def _declare_placeholder(x: te.Tensor, name: str) -> te.Tensor:
    return te.placeholder(get_shape(x), get_dtype(x), name=name)


def _replace_tensors(
    roots: list[te.Tensor], targets: list[te.Tensor], replacements: list[te.Tensor]
) -> list[te.Tensor]:
    """Return `roots` rewritten to read `replacements` instead of recomputing `targets`."""
    stages, tensors = read_stages([*roots, *targets])
    known = {tensor: x for x, tensor in tensors.items() if isinstance(x.op, te.PlaceholderOp)}
    known |= {tensors[y]: x for y, x in zip(targets, replacements, strict=True) if tensors[y] not in known}
    written = write_stages((stage for stage in stages if stage.output not in known), known)
    return [written[tensors[root]] for root in roots]


def _sum_tensors(terms: Sequence[te.Tensor]) -> te.Tensor:
    first, *others = terms
    if not others:
        return first
    return declare_stage(first.name, get_shape(first), lambda i: sum((term(*i) for term in others), first(*i)))


class _AutogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operator: TorchOperator, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = operator.run(tensors)
        context.operator, needed = operator, context.needs_input_grad[1:]
        if any(needed) and any(map(is_float, operator.outputs)):
            candidates = (*tensors, *results)
            context.save_for_backward(*(candidates[index] for index in operator.backward(needed)[1]))
        return results

    @staticmethod
    def backward(context: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        forward, needed = context.operator, context.needs_input_grad[1:]
        float_grads = compress(output_grads, map(is_float, forward.outputs))
        gradients = iter(_AutogradFunction.apply(forward.backward(needed)[0], *context.saved_tensors, *float_grads))
        return None, *(next(gradients) if is_needed else None for is_needed in needed)

"""Decompositions of the ATen operators whose gradient in PyTorch is not that of their ONNX form.

Extrema divide it evenly among tied operands, and fake quantization passes it straight through.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten


def _select_operand(is_preferred: Callable[..., torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> Any:
    selected = torch.where(is_preferred(a, b) | (a != a), a, b)  # `a != a` propagates a NaN
    return torch.where(a == b, a * 0.5 + b * 0.5, selected) if selected.is_floating_point() else selected


def _clamp(x: torch.Tensor, min: torch.Tensor | None = None, max: torch.Tensor | None = None) -> Any:
    x = x if min is None else _select_operand(torch.gt, x, min)
    return x if max is None else _select_operand(torch.lt, x, max)


def _reduce_extrema(
    reducer: Callable[..., Any], x: torch.Tensor, dim: Sequence[int] = (), keepdim: bool = False
) -> Any:
    if not x.is_floating_point() or not x.ndim:
        return NotImplemented
    axes, extremum = list(dim or range(x.ndim)), x
    for axis in axes:
        extremum = reducer(extremum, axis, keepdim=True).values
    is_tied = (x == extremum) | (x != x)
    mean = (torch.where(is_tied, x, 0) / is_tied.to(x.dtype).sum(axes, keepdim=True)).sum(axes, keepdim=True)
    # The rounded mean can differ from the extremum, so it contributes only its gradient.
    stop_gradient = torch.ops.stridec.stop_gradient
    result = torch.where(mean.isfinite(), stop_gradient(extremum) + (mean - stop_gradient(mean)), mean)
    return result if keepdim else result.squeeze(axes)


def _compute_vector_norm(
    x: torch.Tensor, ord: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if not math.isinf(ord):
        return NotImplemented
    return _reduce_extrema(torch.max if ord > 0 else torch.min, x.abs().to(dtype or x.dtype), dim or (), keepdim)


def _fake_quantize(x: torch.Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> torch.Tensor:
    stop_gradient = torch.ops.stridec.stop_gradient
    levels = (x * (1 / scale)).round() + zero_point
    clamped = levels.clamp(quant_min, quant_max)
    return stop_gradient((clamped - zero_point) * scale) + torch.where(levels == clamped, x - stop_gradient(x), 0)


def _fake_quantize_per_channel(x: torch.Tensor, scale: Any, zero_point: Any, axis: int, *limits: int) -> torch.Tensor:
    shape = (-1, *[1] * (x.ndim - 1 - axis))
    return _fake_quantize(x, scale.reshape(shape), zero_point.reshape(shape), *limits)


DECOMPOSITIONS = {
    **dict.fromkeys((aten.maximum.default, aten.max.other, aten.clamp_min.Tensor), partial(_select_operand, torch.gt)),
    **dict.fromkeys((aten.minimum.default, aten.min.other, aten.clamp_max.Tensor), partial(_select_operand, torch.lt)),
    **dict.fromkeys((aten.amax.default, aten.max.default), partial(_reduce_extrema, torch.max)),
    **dict.fromkeys((aten.amin.default, aten.min.default), partial(_reduce_extrema, torch.min)),
    aten.clamp.Tensor: _clamp,
    aten.linalg_vector_norm.default: _compute_vector_norm,
    aten.fake_quantize_per_tensor_affine.default: _fake_quantize,
    aten.fake_quantize_per_tensor_affine.tensor_qparams: _fake_quantize,
    aten.fake_quantize_per_channel_affine.default: _fake_quantize_per_channel,
}

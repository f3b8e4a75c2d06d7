"""Fourier transforms of short frames, as products with a constant matrix."""

import numpy as np
from tvm import te

from stridec import ops
from stridec.frontends.onnx.registry import Node, operator
from stridec.ops.elementwise import elementwise
from stridec.ops.stages import (
    Expr,
    Index,
    declare_stage,
    get_shape,
    make_reduce_axes,
    normalize_axis,
    replace_at,
    require_float_dtype,
    require_integer,
    require_shape,
)
from stridec.targets.errors import Error

MAX_DFT_LENGTH = 4096  # its matrix takes 256 MiB


def _declare_dft(node: Node, x: te.Tensor, axis: int, length: int, *, inverse: bool, onesided: bool) -> te.Tensor:
    """Return the DFT of `x` along `axis`. The last axis holds the real part and, optionally, the imaginary part."""
    shape = get_shape(x)
    if shape[-1] not in (1, 2) or not 1 <= length <= MAX_DFT_LENGTH:
        raise Error(f"cannot transform shape {shape} at length {length}; the limit is {MAX_DFT_LENGTH}")
    transform = (np.fft.irfft if onesided else np.fft.ifft) if inverse else np.fft.fft
    input_length = min(shape[axis], length)
    bins = length // 2 + 1 if onesided and not inverse else length
    node.reserve_bytes((input_length, shape[-1], bins), "complex128")
    responses = np.stack([transform(np.eye(input_length) * unit, length)[:, :bins] for unit in (1, 1j)[: shape[-1]]], 1)
    components = [responses.real] if onesided and inverse else [responses.real, responses.imag]
    dtype = require_float_dtype("a Fourier transform", x)
    matrix = node.declare_table("fourier", np.stack(components, -1).astype(dtype))
    k, c = make_reduce_axes([input_length, shape[-1]])

    def element(index: Index) -> Expr:
        return te.sum(x(*replace_at(index, axis, k)[:-1], c) * matrix(k, c, index[axis], index[-1]), axis=[k, c])

    return declare_stage("fourier", (*replace_at(shape, axis, bins)[:-1], len(components)), element)


@operator("DFT", remark=f"up to length {MAX_DFT_LENGTH}")
def dft(
    x: te.Tensor, length: int | None = None, axis: int | None = None, *, inverse: int = 0, onesided: int = 0, node: Node
) -> te.Tensor:
    axis = normalize_axis((1 if node.opset < 20 else -2) if axis is None else axis, x.ndim)
    extent = get_shape(x)[axis]
    length = length or (2 * (extent - 1) if inverse and onesided else extent)
    return _declare_dft(node, x, axis, length, inverse=bool(inverse), onesided=bool(onesided))


@operator("STFT", remark=f"frames up to length {MAX_DFT_LENGTH}")
def stft(
    x: te.Tensor,
    step: int,
    window: te.Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
    node: Node,
) -> te.Tensor:
    x = x if x.ndim == 3 else ops.reshape(x, (*get_shape(x), 1))  # PyTorch leaves the last axis out
    batch, samples, components = get_shape(x)
    length = length or (samples if window is None else get_shape(window)[0])
    require_shape("the window", window, (length,))
    if length > samples:
        raise Error(f"a frame of {length} is longer than the signal of {samples}")
    count = (samples - length) // require_integer("frame_step", step, minimum=1) + 1
    frames = declare_stage("frames", (batch, count, length, components), lambda i: x(i[0], i[1] * step + i[2], i[3]))
    if window is not None:
        frames = elementwise("window", lambda v, w: v * w, frames, ops.reshape(window, (-1, 1)))
    return _declare_dft(node, frames, 2, length, inverse=False, onesided=bool(onesided))

"""Input preprocessing: the model takes raw pixels instead of normalized floats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import te

from stridec.frontends.te.reader import DTYPES
from stridec.ops.stages import Expr, Index, Shape, declare_stage
from stridec.ops.window import Layout
from stridec.targets.artifact.program import Preprocessing
from stridec.targets.dtype import DType
from stridec.targets.errors import Error

MAX_COLOR_CHANNELS = 4


@dataclass(frozen=True)
class Camera:
    """The model receives `(pixel - mean) / std`. `mean` and `std` are in pixel units, scalar or per channel."""

    dtype: str = "uint8"
    layout: str = "nhwc"  # or "nchw"; the layout of the pixels, independent of the model's
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise Error(f"an input's dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if self.layout not in ("nhwc", "nchw"):
            raise Error(f"an input's layout must be nhwc or nchw, not {self.layout!r}")
        mean, std = np.ravel(self.mean), np.ravel(self.std)
        if not all(v.dtype.kind in "iuf" and np.isfinite(v).all() for v in (mean, std)) or not std.all():
            raise Error(f"mean {self.mean!r} and std {self.std!r} must be finite numbers, and std nonzero")
        if self.dtype == "uint8" and (mean > 0).all() and (mean < 1).all() and (std < 1).all():
            flags = [",".join(f"{255 * v:g}" for v in values) for values in (mean, std)]
            raise Error(
                f"mean {self.mean} and std {self.std} assume pixels in [0, 1], but uint8 pixels reach 255: "
                f"use --mean {flags[0]} --std {flags[1]}"
            )

    def to_preprocessing(self) -> Preprocessing:
        """Return the form that a manifest stores, in which `mean` and `std` are tuples of floats."""
        mean, std = (tuple(map(float, np.ravel(values))) for values in (self.mean, self.std))
        return Preprocessing(self.dtype, self.layout, mean, std)

    def declare_input(self, name: str, shape: Shape, dtype: DType) -> tuple[te.Tensor, te.Tensor]:
        """Return the pixel placeholder, and the normalized tensor of `shape` and `dtype` that the model reads."""
        if len(shape) != 4 or not dtype.is_float:
            raise Error(f"the input {name!r} is {dtype} of shape {shape}, not a batch of floating-point images")
        model_layout = infer_layout(shape)
        pixel_layout = Layout(channels_last=self.layout == "nhwc")
        channels = model_layout.split(shape)[1]
        pixels = te.placeholder(pixel_layout.join(*model_layout.split(shape)), self.dtype, name=name)
        mean = _declare_channel_values("mean", np.ravel(self.mean), channels, dtype)
        scale = _declare_channel_values("std", 1 / np.ravel(self.std), channels, dtype)

        def element(index: Index) -> Expr:
            n, c, position = model_layout.split(index)
            return (pixels(*pixel_layout.join(n, c, position)).astype(dtype) - mean(c)) * scale(c)

        return pixels, declare_stage(f"{name}/normalized", shape, element)


def infer_layout(shape: Sequence[int]) -> Layout:
    """Infer the layout, which ONNX does not record. Models from TensorFlow have the color channels last."""
    return Layout(channels_last=shape[-1] <= MAX_COLOR_CHANNELS < shape[1])


def _declare_channel_values(name: str, values: np.ndarray, channels: int, dtype: str) -> te.Tensor:
    if len(values) not in (1, channels):
        raise Error(f"{name} has {len(values)} values for an image of {channels} channels")

    def element(index: Index) -> Expr:
        value = te.const(float(values[-1]), dtype)
        for channel in reversed(range(len(values) - 1)):
            value = te.if_then_else(index[0] < channel + 1, te.const(float(values[channel]), dtype), value)
        return value

    return declare_stage(name, (channels,), element)

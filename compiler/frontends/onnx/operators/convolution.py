"""Convolution and pooling."""

from typing import Any

from tvm import te

from stridec import ops
from stridec.frontends.onnx.operators.reductions import declare_p_norm
from stridec.frontends.onnx.registry import Ints, Node, lookup_option, operator
from stridec.ops.movement import ravel
from stridec.ops.pooling import locate_maxima, pool
from stridec.ops.stages import Expr, Index, declare_stage, get_shape
from stridec.ops.transposed import conv_transpose_cropped, make_transposed_window
from stridec.ops.window import Layout, Padding, Window, normalize_padding, normalize_per_axis, split_padding
from stridec.targets.errors import Error

CHANNELS_FIRST = Layout(channels_last=False)
_AUTO_PADS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def pair_pads(pads: Ints) -> list[tuple[int, int]]:
    """Return (before, after) per axis. ONNX lists all begin pads, then all end pads."""
    if len(pads) % 2:
        raise Error(f"pads {pads} must hold a beginning and an end for each axis")
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def convert_geometry(
    auto_pad: str = "NOTSET", pads: Ints | None = None, strides: Ints | None = None, dilations: Ints | None = None
) -> dict[str, Any]:
    """Convert the window attributes of convolution and pooling to the keywords of `ops`."""
    if auto_pad in ("NOTSET", ""):
        padding: Padding = pair_pads(pads) if pads else 0
    else:
        padding = lookup_option("auto_pad", auto_pad, _AUTO_PADS)
    return {"stride": strides or 1, "padding": padding, "dilation": dilations or 1}


def make_onnx_window(x: te.Tensor, kernel: Ints, ceil_mode: int = 0, **geometry: Any) -> Window:
    sizes = CHANNELS_FIRST.get_extents("a window", x)[2]
    return Window.from_arguments(sizes, kernel, ceil_mode=bool(ceil_mode), **convert_geometry(**geometry))


def check_kernel_shape(w: te.Tensor, kernel_shape: Ints | None) -> None:
    if kernel_shape and tuple(kernel_shape) != get_shape(w)[2:]:
        raise Error(f"kernel_shape {kernel_shape} does not match weights of shape {get_shape(w)}")


@operator("Conv")
def conv(
    x: te.Tensor,
    w: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> te.Tensor:
    check_kernel_shape(w, kernel_shape)
    return ops.conv(x, w, bias, groups=group, **convert_geometry(**geometry))


@operator("ConvTranspose")
def conv_transpose(
    x: te.Tensor,
    w: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    **geometry: Any,
) -> te.Tensor:
    check_kernel_shape(w, kernel_shape)
    keywords = convert_geometry(**geometry)
    window = make_transposed_window(x, w, CHANNELS_FIRST, keywords["stride"], keywords["dilation"])
    padding, rank = keywords["padding"], len(window.sizes)
    extra = normalize_per_axis("output_padding", output_padding or 0, rank, minimum=0)
    if not output_shape and padding in ("same", "same_lower"):
        output_shape = [size * stride for size, stride in zip(window.output_sizes, window.stride, strict=True)]
    if output_shape:
        output_sizes = normalize_per_axis("output_shape", output_shape[-rank:], rank, minimum=1)
        totals = [size + e - n for size, e, n in zip(window.sizes, extra, output_sizes, strict=True)]
        pads = [split_padding(total, larger_first=padding != "same") if total > 0 else (0, total) for total in totals]
    else:
        pads = list(normalize_padding(0 if padding == "valid" else padding, rank))
    crops = [(before, after - e) for (before, after), e in zip(pads, extra, strict=True)]
    return conv_transpose_cropped(x, w, bias, window, crops, group, CHANNELS_FIRST)


@operator("Col2Im")
def col2im(columns: te.Tensor, image_shape: Ints, block_shape: Ints, **geometry: Any) -> te.Tensor:
    return ops.col2im(columns, image_shape, block_shape, **convert_geometry(**geometry))


@operator("MaxPool")
def max_pool(
    x: te.Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, storage_order: int = 0, node: Node, **geometry: Any
) -> te.Tensor | tuple[te.Tensor, te.Tensor]:
    maxima = ops.max_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **convert_geometry(**geometry))
    if node.output_count == 1:
        return maxima
    shape = get_shape(x)
    argmax = locate_maxima(x, maxima, make_onnx_window(x, kernel_shape, ceil_mode, **geometry))
    order = slice(None, None, -1 if storage_order else 1)

    def offset(index: Index) -> Expr:
        return ravel([*index[:2], *argmax(index)[order]], shape[:2] + shape[2:][order]).astype("int64")

    return maxima, declare_stage("indices", get_shape(maxima), offset)


@operator("AveragePool")
def average_pool(
    x: te.Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> te.Tensor:
    keywords = convert_geometry(**geometry) | {"ceil_mode": bool(ceil_mode)}
    return ops.avg_pool(x, kernel_shape, count_include_pad=bool(count_include_pad), **keywords)


@operator("LpPool")
def lp_pool(x: te.Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, p: int = 2, **geometry: Any) -> te.Tensor:
    window = make_onnx_window(x, kernel_shape, ceil_mode, **geometry)
    return declare_p_norm(x, p, lambda powers: pool("window_sum", te.sum, powers, window, CHANNELS_FIRST, 0))


operator("GlobalAveragePool")(ops.global_avg_pool)
operator("GlobalMaxPool")(ops.global_max_pool)


@operator("GlobalLpPool")
def global_lp_pool(x: te.Tensor, *, p: int = 2) -> te.Tensor:
    return lp_pool(x, kernel_shape=list(get_shape(x)[2:]), p=p)

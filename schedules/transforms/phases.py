"""Makes a strided convolution dense by moving the input's phases into its channels.

    sum(x[s * o + k, c] * w[k, c])  =  sum(x'[o + q, p, c] * w'[q, p, c]),  where k = s * q + p

A 7x7 filter of stride 2 over 3 channels becomes a 4x4 one over 12, which suits Winograd well.
"""

from collections.abc import Callable

from stridec.schedules.analysis.contraction import Contraction
from stridec.schedules.analysis.sliding_windows import find_sliding_windows, get_channel_axes
from stridec.schedules.ir import (
    TRUE,
    Axis,
    Expr,
    Index,
    Stage,
    all_of,
    define_stage,
    index_min,
    multiply,
    reduce_over,
    select,
    substitute,
    unravel,
    within,
)

# For a flat channel index, the condition on the tap axes that a weight belongs to the original filter. The others are
# zeros that pad the filter to a multiple of the stride, and must not be multiplied by a NaN.
TapMask = Callable[[Index], Expr]


def accept_all_taps(channel: Index) -> Expr:
    """The `TapMask` of a filter that has not been padded."""
    return TRUE


def decompose_polyphase(contraction: Contraction) -> tuple[list[Stage], Stage, TapMask]:
    """Return the stages for x' and w', their convolution, and its tap mask. No window may be dilated."""
    a, b, stage = contraction.a, contraction.b, contraction.stage
    assert b
    indices = {coordinate: coordinate.index for coordinate in a.coordinates}
    taps: dict[Axis, Index] = {}
    pixels, steps, phases, windows, tap_guards = [], [], [], [], []
    for window in find_sliding_windows(contraction):
        phase, step = Axis("phase", window.stride), Axis("step", -(-window.tap.extent // window.stride))
        pixel = Axis("pixel", window.output.extent + step.extent - 1)
        indices[window.coordinate] = window.get_coordinate(pixel.index * window.stride + phase)
        tap = step.index * window.stride + phase
        taps[window.tap] = window.get_tap(index_min(tap, window.tap.extent - 1))
        tap_guards.append(within(tap, high=window.tap.extent))
        pixels.append(pixel)
        steps.append(step)
        phases.append(phase)
        windows.append(window.output.index + step)

    channels = (*phases, *get_channel_axes(contraction))
    sliding = {axis for window in find_sliding_windows(contraction) for axis in (window.output, window.tap)}
    images = [axis for axis in stage.axes if axis in a.axes - sliding]
    filters = [axis for axis in stage.axes if axis in b.axes]
    x = define_stage(f"{a.tensor.name}/phases", [*images, *pixels, *channels], a.read(list(indices.values())))
    is_tap = all_of(*tap_guards)
    weights = select(is_tap, substitute(b.value, taps), b.fill)
    w = define_stage(f"{b.tensor.name}/phases", [*steps, *channels, *filters], weights)
    total = reduce_over("add", [*steps, *channels], multiply(x.output[*images, *windows, *channels], w.target))
    return [x, w], stage.replace_reduction(total), lambda channel: substitute(is_tap, unravel(channel, channels))

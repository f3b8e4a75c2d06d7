"""The geometry of the HTML report's plots, in pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

from stridec.diagnostics.html.layers import Layer
from stridec.lowering.memory_planning import Block

WIDTH, HEIGHT = 480, 280  # of a plot, inside its axes
ROW_HEIGHT, GUTTER = 44, 72  # of the graph


@dataclass(frozen=True)
class Plot:
    x_ticks: list[tuple[float, float]]  # (pixel coordinate, value)
    y_ticks: list[tuple[float, float]]
    marks: list[tuple]
    polyline: str = ""


def build_edge_paths(layers: Sequence[Layer]) -> list[str]:
    """Return an SVG path for each graph edge. Its curvature grows with the number of layers that it skips."""
    paths = []
    for index, layer in enumerate(layers):
        for source in layer.reads:
            top, bottom = ((row + 0.5) * ROW_HEIGHT for row in (source, index))
            control_x = GUTTER - 10 - 80 * (1 - (index - source) ** -0.5)
            paths.append(f"M{GUTTER - 10},{top} C{control_x:.0f},{top} {control_x:.0f},{bottom} {GUTTER - 10},{bottom}")
    return paths


def _make_log_scale(values: Sequence[float], length: int) -> tuple[Callable[[float], float], list[float]]:
    low = floor(log10(min(values)))
    high = max(low + 1, ceil(log10(max(values))))
    return lambda value: (log10(value) - low) / (high - low) * length, [10.0**n for n in range(low, high + 1)]


def build_roofline_plot(layers: Sequence[Layer], peak: float, bandwidth: float) -> Plot:
    """Plot each layer's GFLOP/s against its arithmetic intensity in FLOP per byte."""
    points = [(layer, layer.flops / layer.bytes, layer.flops / layer.cost / 1e9) for layer in layers if layer.flops]
    peak, bandwidth, total = peak / 1e9, bandwidth / 1e9, sum(layer.cost for layer in layers)
    x, x_values = _make_log_scale([peak / bandwidth, *(intensity for _, intensity, _ in points)], WIDTH)
    y, y_values = _make_log_scale([peak, x_values[0] * bandwidth, *(speed for _, _, speed in points)], HEIGHT)
    corners = (x_values[0], x_values[0] * bandwidth), (peak / bandwidth, peak), (x_values[-1], peak)
    return Plot(
        [(x(value), value) for value in x_values],
        [(HEIGHT - y(value), value) for value in y_values],
        [
            (layer, x(flop_per_byte), HEIGHT - y(speed), 2.5 + 18 * (layer.cost / total) ** 0.5, speed)
            for layer, flop_per_byte, speed in points
        ],
        " ".join(f"{x(flop_per_byte):.1f},{HEIGHT - y(speed):.1f}" for flop_per_byte, speed in corners),
    )


def build_workspace_plot(blocks: Sequence[Block], steps: int, size: int) -> Plot:
    """Plot each of `blocks` as a rectangle: its address range against its live range in steps."""
    x_scale, y_scale = WIDTH / max(steps, 1), HEIGHT / size
    marks = []
    for block in blocks:
        top, height = HEIGHT - (block.offset + block.tensor.nbytes) * y_scale, block.tensor.nbytes * y_scale
        left, width = block.first_call * x_scale, (block.last_call + 1 - block.first_call) * x_scale
        marks.append((block, left, top, width, height))
    x_ticks = [(step * x_scale, float(step)) for step in range(0, steps + 1, max(1, steps // 5))]
    return Plot(x_ticks, [(HEIGHT * (1 - quarter / 4), size * quarter / 4) for quarter in range(5)], marks)

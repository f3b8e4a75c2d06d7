"""Transforms one tile of an image, a dimension at a time, in vectors along its channels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from stridec.schedules.analysis.contraction import Coordinate, Operand
from stridec.schedules.cpu.emit.builder import Builder
from stridec.schedules.emit.loops import Tiling, emit_point_loops
from stridec.schedules.emit.values import lanes
from stridec.schedules.ir import TRUE, Axis, Expr, Index, IndexLike, Load, Tensor, as_index, ravel, substitute
from stridec.schedules.math.winograd import apply_transform, count_transform_operations
from stridec.targets.cpu.description import Cpu

Point = dict[Axis, Index]
TilePosition = Sequence[IndexLike]  # within a tile


def get_line_positions(line: TilePosition, dimension: int, count: int) -> list[TilePosition]:
    return [[*line[:dimension], index, *line[dimension + 1 :]] for index in range(count)]


def pair_with_positions(line: TilePosition, dimension: int, results: list[Load]) -> Iterator[tuple[TilePosition, Load]]:
    return zip(get_line_positions(line, dimension, len(results)), results, strict=True)


def get_intermediate_shapes(matrices: Sequence[np.ndarray]) -> list[list[int]]:
    """Return the shape of a tile before each dimension is transformed."""
    output_shape, input_shape = ([matrix.shape[side] for matrix in matrices] for side in (0, 1))
    return [output_shape[:count] + input_shape[count:] for count in range(len(matrices))]


def iterate_tile_lines(code: Builder, shape: Sequence[int], dimension: int) -> Iterator[TilePosition]:
    """Loop over every dimension of `shape` except `dimension`."""
    axes = [Axis("i", 1 if index == dimension else extent) for index, extent in enumerate(shape)]
    return (list(point.values()) for point in emit_point_loops(code, axes))


def apply_matrix(code: Builder, matrix: np.ndarray, values: Sequence[Expr]) -> list[Load]:
    results = apply_transform(matrix, [code.to_register(value) for value in values])
    return [code.to_register(result) for result in results]


def estimate_transform_cycles(matrices: Sequence[np.ndarray], cpu: Cpu) -> float:
    """Return the cycles to transform one vector of one tile."""
    total = 0.0
    for matrix, shape in zip(matrices, get_intermediate_shapes(matrices), strict=True):
        stores, loads = matrix.shape
        line_cycles = max(count_transform_operations(matrix) / cpu.fmas_per_cycle, stores) + (loads + stores) / 4
        total += line_cycles * prod(shape) / loads
    return total


@dataclass(frozen=True)
class TileDimension:
    """One dimension of a tile: its transform matrix, and the map from (tile, offset) to an image index."""

    matrix: np.ndarray
    coordinate: Coordinate
    tile_axis: Axis
    get_image_index: Callable[[Index, Index], Index]


class TileReader:
    """Reads an image with contiguous channels. `zeros` has one element per channel and is read for padding."""

    def __init__(
        self, code: Builder, cpu: Cpu, image: Operand, dimensions: Sequence[TileDimension], zeros: Tensor
    ) -> None:
        self.code, self.image, self.dimensions, self.zeros = code, image, dimensions, zeros
        self.shapes = get_intermediate_shapes([dim.matrix for dim in dimensions])
        self.product_counts = [len(dim.matrix) for dim in dimensions]
        self.lane_count = cpu.vector_bytes // zeros.itemsize
        in_l1 = cpu.l1_bytes // 3 // (prod(self.product_counts) * cpu.vector_bytes)
        self.channels = Tiling.regular(zeros.size, self.lane_count << max(0, in_l1.bit_length() - 1))
        self.intermediates = [
            code.allocate_scratch("pass", [*shape, self.channels.size], zeros.dtype) for shape in self.shapes[1:]
        ]

    def transform_tile(self, tile: Point, target: Callable[[Index, Index], Load]) -> None:
        """Transform `tile` and store the results at `target(product, channel)`."""
        code = self.code
        for start, length in self.channels.emit_loops(code):
            for dimension, shape in enumerate(self.shapes):
                for line in iterate_tile_lines(code, shape, dimension):
                    positions = get_line_positions(line, dimension, shape[dimension])
                    sources = [self._create_source_reader(tile, dimension, position, start) for position in positions]
                    for offset, width in Tiling.regular(length, self.lane_count).emit_loops(code):
                        vector, matrix = offset + lanes(width), self.dimensions[dimension].matrix
                        results = apply_matrix(code, matrix, [read(vector) for read in sources])
                        for position, result in pair_with_positions(line, dimension, results):
                            if dimension < len(self.intermediates):
                                code.assign(self.intermediates[dimension][*position, vector], result)
                            else:
                                code.assign(target(ravel(position, self.product_counts), start + vector), result)

    def _create_source_reader(
        self, tile: Point, dimension: int, position: TilePosition, start: Index
    ) -> Callable[[Index], Load]:
        """Return a reader of the channels from `start` on, in the input of the pass over `dimension`."""
        if dimension:
            return lambda offset: self.intermediates[dimension - 1][*position, offset]
        return self.read_pixel(tile, position, start)

    def read_pixel(self, tile: Point, position: TilePosition, start: Index) -> Callable[[Index], Load]:
        """Return a reader of the image's channels from `start` on, at `position` within `tile`."""
        image = self.image
        values = {**dict.fromkeys(image.axes, as_index(0)), **tile}
        window_indices = {
            dim.coordinate: dim.get_image_index(tile[dim.tile_axis], as_index(n))
            for dim, n in zip(self.dimensions, position, strict=True)
        }
        indices = [window_indices.get(coord) or substitute(coord.index, values) for coord in image.coordinates]
        address, guard = image.compute_address(indices) + start, image.compute_guard(indices)
        if guard is TRUE:
            return lambda offset: image.tensor[address + offset]
        return self.code.select_view(guard, image.tensor[address], self.zeros[0]).__getitem__

"""Prefetches activations that are too large for the caches.

A tile touches a line in each of several pixels, and the next tile other lines of the same pixels. Hardware
prefetchers do not detect that pattern, so consecutive tiles prefetch consecutive ranges of each tensor.
"""

from collections.abc import Iterator, Sequence
from math import prod

from stridec.schedules.cpu.gemm.blocking import Blocking
from stridec.schedules.cpu.gemm.micro_kernel import PrefetchRange
from stridec.schedules.cpu.gemm.position import TilePosition
from stridec.schedules.cpu.machine import LINE_BYTES, MAX_PREFETCHES, exceeds_l2
from stridec.schedules.emit.loops import ceil_div
from stridec.schedules.ir import Load, as_index, extents, index_min, ravel, select, substitute, unravel, within
from stridec.targets.cpu.description import Cpu

_PREFETCH_DISTANCE_BYTES = 4096  # memory bandwidth times latency, with a margin
_LOOKAHEAD_PANELS = 2


def compute_stream_ranges(
    blocking: Blocking, cpu: Cpu, position: TilePosition, accesses: Sequence[Load]
) -> Iterator[tuple[Load, int]]:
    """Yield (start, length) of this tile's prefetch range for each streamed tensor in `accesses`."""
    first, tile, panel = position.item.tiles[0], position.rows.slot, position.panel.slot
    block = ravel(position.block.position, blocking.depth.shape)
    orientation, panels, passes = blocking.orientation, blocking.panels.count, prod(blocking.depth.shape)
    a, tile_count = orientation.a, blocking.tiles_per_block
    if orientation.groups or not orientation.rows or blocking.column_block_count > 1 or blocking.get_stream_stride(a):
        return
    if not blocking.config.rows_outer and panels > 1:
        chunk_index = (block * panels + panel) * tile_count + tile
    elif passes > 1:
        chunk_index = (block * tile_count + tile) * panels + panel
    else:  # each tile of rows is finished before the next
        first, chunk_index, tile_count = first + tile, panel, 1
    for access in dict.fromkeys(accesses):
        tensor, address = access.tensor, access.address
        size = ceil_div(tensor.size, blocking.row_tile_count)
        is_in_order = address.factor(orientation.rows[-1]) >= tensor.shape[-1] if tensor.shape else False
        is_fully_read = prod(extents(address.free_axes)) >= tensor.size
        fits = tile_count * size * tensor.itemsize <= 2 * cpu.l2_bytes
        if exceeds_l2(cpu, tensor) and is_in_order and is_fully_read and fits:
            window = sum(max(0, address.factor(axis)) * (axis.extent - 1) for axis in orientation.depth)
            distance = max(0, address.offset + window) + tile_count * size + _PREFETCH_DISTANCE_BYTES // tensor.itemsize
            chunk = ceil_div(size, panels * passes)
            yield tensor[first * tensor.size // blocking.row_tile_count + distance + chunk_index * chunk], chunk


def compute_window_prefetches(blocking: Blocking, cpu: Cpu, position: TilePosition) -> Iterator[PrefetchRange]:
    """Prefetch for a channels-first window, which reads a few rows per plane: too many streams for the hardware.

    At each channel, a tile prefetches its part of a plane of the next block of K. After the last block, it prefetches
    the first block of the next work item.
    """
    orientation, a, depth = blocking.orientation, blocking.orientation.a, blocking.depth
    (channel, *taps), pixels = orientation.depth, orientation.plane_pixel_axes
    if not taps and not orientation.is_channelwise and not blocking.get_stream_stride(a):
        has_large_stride = a.stride(channel) * a.tensor.itemsize >= _PREFETCH_DISTANCE_BYTES
        pixels = tuple(axis for axis in orientation.rows if has_large_stride and 0 < a.stride(axis) < a.stride(channel))
    if not pixels or depth.split_axis is not channel:
        return
    plane, count, line = a.stride(channel), prod(extents(pixels)), LINE_BYTES // a.tensor.itemsize
    tile = ceil_div(blocking.line_tiles.size * plane, count)
    item = tile * (1 if blocking.config.rows_outer and depth.tiling.count == 1 else blocking.tiles_per_block)
    chunk = ceil_div(tile, blocking.panels_per_block)
    fits = 2 * item * depth.tiling.size * a.tensor.itemsize <= cpu.l2_bytes
    # If many panels share each line, the first panel's stall costs less than their prefetches would.
    if exceeds_l2(cpu, a.tensor) and 2 * a.size > a.tensor.size and fits and 4 * chunk >= line:
        block, row = position.block, position.rows.get_indices(0)
        k_block, origin = block.position[-1], depth.tiling.get_origin
        is_last = within(k_block, depth.tiling.count - 1)
        advance = as_index(select(is_last, as_index(item), origin(k_block + 1) * plane)) - origin(k_block) * plane
        halo = pixels[-1].extent * plane // count + sum(max(0, a.stride(axis)) * (axis.extent - 1) for axis in taps)
        start = substitute(a.address, {**row, **block.values, **dict.fromkeys([*pixels, *taps], as_index(0))})
        start += ravel([row[axis] for axis in pixels], extents(pixels)) * plane // count
        start += halo + advance + position.panel.slot * chunk
        step = ravel(taps, extents(taps))
        yield PrefetchRange.from_partition(a.tensor[start], chunk, as_index(0), 1, step, prod(extents(taps)))


def compute_plane_prefetches(blocking: Blocking, cpu: Cpu, position: TilePosition) -> Iterator[Load]:
    """Prefetch for channels first, where columns are pixels and each channel is a stream: too many for the hardware.

    A tile prefetches a later panel of its output rows, and of its part of B's rows. If the columns are only one image
    row, that is the same panel of the next image row.
    """
    orientation, width = blocking.orientation, blocking.panel_width
    contraction, b, column = orientation.contraction, orientation.b, orientation.column
    if orientation.is_channelwise or not b:
        return
    image_row = next((axis for axis in orientation.groups if b.stride(axis) == column.extent), None)
    if column.extent * (image_row.extent if image_row else 1) * b.tensor.itemsize < _PREFETCH_DISTANCE_BYTES:
        return
    is_short = column.extent * b.tensor.itemsize < _PREFETCH_DISTANCE_BYTES
    origin, depth = {**position.block.values, column: position.panel.start}, position.block.axes

    def get_lines(access: Load, row: int) -> Iterator[Load]:
        tensor, step = access.tensor, access.address.factor(column)
        distance = access.address.factor(image_row) if image_row and is_short else _LOOKAHEAD_PANELS * width * step
        lines = range(0, width * step, LINE_BYTES // tensor.itemsize) if exceeds_l2(cpu, tensor) else ()
        indices = origin | position.rows.get_indices(row)
        return (tensor[substitute(access.address, indices) + distance + offset] for offset in lines)

    rows = range(position.rows.height)
    for access in contraction.epilogue_accesses:
        if 0 < (step := access.address.factor(column)) <= len(rows) and access.tensor.size >= contraction.stage.size:
            yield from (load for row in rows[::step] for load in get_lines(access, row))  # skipped rows share lines
    if blocking.config.packing == "none" and b.stride(column) == 1:
        steps = prod(extents(depth))
        chunk = min(ceil_div(steps, blocking.tiles_per_block), MAX_PREFETCHES)
        for index in range(chunk):
            indices = unravel(index_min(position.rows.slot * chunk + index, steps - 1), depth)
            yield from (substitute(load, indices) for load in get_lines(b.tensor[b.address], 0))

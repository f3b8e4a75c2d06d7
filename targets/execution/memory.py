"""Aligned memory for weights, workspaces and results."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stridec.targets.artifact.program import ALIGNMENT
from stridec.targets.platforms import HOST

HUGE_PAGE_BYTES = 2 << 20

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD_OFFSET = object.__basicsize__


def get_data_address(array: np.ndarray) -> int:
    """Return `array.ctypes.data` at a tenth of the cost. NumPy's C ABI stores it after the object header."""
    return _pointer_at(id(array) + _DATA_FIELD_OFFSET).value


def allocate_aligned(size: int) -> np.ndarray:
    """Allocate `size` uninitialized bytes on the heap, aligned to a cache line."""
    return _slice_aligned(np.empty(size + ALIGNMENT, np.uint8), ALIGNMENT, size)


def allocate_long_lived(size: int) -> np.ndarray:
    """Allocate `size` aligned bytes that every run accesses. Large blocks use huge pages to reduce TLB misses."""
    if size < HUGE_PAGE_BYTES // 4:
        return allocate_aligned(size)
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    HOST.advise_huge_pages(pages)
    return _slice_aligned(np.frombuffer(pages, np.uint8), HUGE_PAGE_BYTES, size)


def copy_in_parallel(destination: np.ndarray, source: np.ndarray) -> None:
    """Do `destination[...] = source`, on all cores if it is large. The arrays must not overlap."""
    if destination.nbytes < 2 * HUGE_PAGE_BYTES:
        destination[...] = source
        return
    thread_count = min(HOST.count_usable_cores(), destination.nbytes // HUGE_PAGE_BYTES)
    axis = int(np.argmax(np.abs(destination.strides) * (np.array(destination.shape) >= thread_count)))
    arrays = destination, np.broadcast_to(source, destination.shape)
    with ThreadPoolExecutor(thread_count) as workers:
        list(workers.map(np.copyto, *(np.array_split(array, thread_count, axis) for array in arrays)))


def _slice_aligned(block: np.ndarray, alignment: int, size: int) -> np.ndarray:
    start = -get_data_address(block) % alignment
    return block[start : start + max(size, 1)][:size]

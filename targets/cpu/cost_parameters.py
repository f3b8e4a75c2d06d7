"""The fitted constants of the CPU cost model. `benchmarks/fit_cost_model.py` fits them on any machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuCostParameters:
    """The defaults were fitted on a Zen 3."""

    kernel_start_cycles: float = 150  # with a cold instruction cache
    barrier_cycles: float = 3000  # about a microsecond
    usable_cache_fraction: float = 0.7  # of a cache, for data that must stay in it until reuse
    shuffle_cycles: tuple[float, ...] = (1.5, 1.5, 2.5, 4.5)  # to load a vector with a lane stride of -1, 2, 3 or 4

    # Loop nests.
    iteration_cycles: float = 0.5  # for each vector
    horizontal_reduction_cycles: float = 20

    # The GEMM core.
    tile_cycles: float = 25  # to enter and leave a register tile's loops
    work_item_cycles: float = 40
    load_efficiency: float = 0.85  # of the peak: a load-bound loop has no slack for a cache miss
    load_cycles: float = 0.04  # that each load adds to a step of K, even if loads are not the bottleneck
    channelwise_load_cycles: float = 0.1  # likewise, in a depthwise or pooling tile
    unfused_efficiency: float = 0.82  # of the peak, if a dot product needs a separate addition
    unprefetched_bytes: float = 256  # of each contiguous run, until hardware prefetching starts
    stall_fraction: float = 0.5  # of the time of a demand load, during which no arithmetic runs
    conflict_free_fraction: float = 0.3  # of L2, which A can fill without set conflicts
    conflict_stall_fraction: float = 0.3  # of the time of a conflict miss
    strided_store_slowdown: float = 1.3

    sparse_row_cycles: float = 14  # row set-up, and the mispredicted branch at the row's end
    sparse_term_cycles: float = 0.3  # to find the next nonzero term

    winograd_tile_cycles: float = 6
    winograd_weight_cycles: float = 2.5  # to transform and store one vector of integer weights
    winograd_gradient_efficiency: float = 0.85  # of the peak

    fft_operation_slots: float = 0.8  # FMA issue slots: loads, stores and some additions use other ports
    fft_copy_cycles: float = 1.5  # per vector, to or from scratch memory
    fft_transpose_cycles: float = 3  # per vector

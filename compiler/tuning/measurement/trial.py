"""Lowers trials to steps for the runner. A trial compares the run times of variants of one workload."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from math import ceil, log2
from typing import Any

import numpy as np

from stridec.lowering.kernel_lowering import LoweredKernel
from stridec.schedules.ir import Stage, Tensor
from stridec.targets.artifact.program import ALIGNMENT, Address, Program, Step, TensorSpec, align_size
from stridec.targets.dtype import DType
from stridec.tuning.measurement import harness_kernels
from stridec.tuning.search.kernel_builder import CompiledKernel, KernelBuilder
from stridec.tuning.search.workloads import Variant, Workload


@dataclass
class Trial:
    workload: Workload
    reference: Variant  # the cost model's choice
    variants: list[Variant]  # the incumbent first
    speedup: float  # the incumbent's, over the reference
    best_seconds: float  # the incumbent's in earlier trials, or 0
    seconds: float  # `best_seconds`, or an estimate


@dataclass(frozen=True)
class CandidateSteps:
    """The step ranges of one candidate."""

    setup: list[range]  # runs once, before the repeats
    repeat: list[range]  # the last range is the candidate; the preceding ones prepare the caches
    check: list[range]  # writes the squared error and the squared norm to the two outputs


@dataclass
class BumpAllocator:
    size: int = 0

    def allocate(self, size: int) -> Address:
        offset, self.size = self.size, self.size + align_size(size)
        return Address("workspace", offset)


@dataclass
class BenchmarkProgram:
    """The steps of any number of trials. They run one trial at a time, and so share a workspace."""

    kernel_builder: KernelBuilder
    steps: list[Step] = field(default_factory=list)
    functions: dict[str, CompiledKernel] = field(default_factory=dict)
    weights: bytearray = field(default_factory=bytearray)
    workspace_bytes: int = 0

    def add_trial(self, trial: Trial) -> tuple[list[range], list[CandidateSteps]]:
        """Append `trial`. Returns the step ranges that generate its data, and those of each candidate."""
        workload, stage, allocator = trial.workload, trial.workload.problem.stage, BumpAllocator()
        buffers = {tensor: allocator.allocate(tensor.nbytes) for tensor in dict.fromkeys([stage.output, *stage.inputs])}
        expected = allocator.allocate(stage.output.nbytes)
        fills = {}
        for seed, (tensor, address) in enumerate(buffers.items()):
            scale, zero_fraction = _compute_input_scale(stage, tensor), workload.problem.get_sparsity(tensor)
            fills[tensor] = self._add_fill(address, tensor, seed, scale, zero_fraction)
        reference = [
            self._add_fill(expected, stage.output, 0, _compute_input_scale(stage, stage.output)),
            *self._add_variant(trial.reference, buffers | {stage.output: expected}, allocator),
            *(fills[tensor] for tensor in stage.inputs if tensor in stage.written_tensors),  # a group updates them
        ]
        comparison = [
            self._add_harness(define, (stage.output.size, stage.output.dtype), addresses, allocator)
            for define, addresses in (
                (harness_kernels.define_squared_error, [Address("output", 0), buffers[stage.output], expected]),
                (harness_kernels.define_squared_norm, [Address("output", 1), expected]),
            )
        ]

        # In a model, a layer's scratch and intermediates are in a recently used part of the workspace.
        temporary_bytes = max(self._count_temporary_bytes(variant, buffers) for variant in trial.variants)
        temporary_size = 2 ** ceil(log2(temporary_bytes / DType.FLOAT32.itemsize)) if temporary_bytes else 0
        temporary = Tensor("temporary", (temporary_size,), DType.FLOAT32)
        temporary_address = allocator.allocate(temporary.nbytes)
        data_steps, cache_setup = list(fills.values()), []
        flush_buffer = Tensor("flush_buffer", (workload.flush_bytes // DType.FLOAT32.itemsize,), DType.FLOAT32)
        if flush_buffer.size:
            address = allocator.allocate(flush_buffer.nbytes)
            data_steps.append(self._add_fill(address, flush_buffer, 0, 1))  # unwritten pages all map to one zero page
            operands = [allocator.allocate(flush_buffer.nbytes // 16), address]
            flush = self._add_harness(harness_kernels.define_cache_flush, flush_buffer.shape, operands, allocator)
            cache_setup = [flush, self._add_fill(temporary_address, temporary, 0, 1)] if temporary.size else [flush]
        cache_setup += [fills[tensor] for tensor in workload.warm_tensors]

        candidate_steps = []
        for variant in trial.variants:
            setup, run = self._add_variant(variant, buffers, allocator, BumpAllocator(temporary_address.position))
            repeat_steps = [*[run] * workload.needs_warmup(trial.seconds), *cache_setup, run]
            check_steps = [*fills.values(), *reference, setup, run, *comparison]
            candidate_steps.append(CandidateSteps([setup], repeat_steps, check_steps))
        self.workspace_bytes = max(self.workspace_bytes, allocator.size)
        return data_steps, candidate_steps

    def build_program(self) -> tuple[Program, Any]:
        """Return the program of all the added trials, and the back end's code for it."""
        outputs = tuple(TensorSpec(name, (1,), "float32") for name in ("squared error", "squared norm"))
        builder, kernels = self.kernel_builder, {name: function.code for name, function in self.functions.items()}
        program = Program((), outputs, tuple(self.steps), bytes(self.weights), self.workspace_bytes, builder.threads)
        return program, builder.backend.combine_kernels(kernels)

    def _add_variant(
        self,
        variant: Variant,
        buffers: Mapping[Tensor, Address],
        allocator: BumpAllocator,
        temporary_allocator: BumpAllocator | None = None,
    ) -> tuple[range, range]:
        addresses = {**buffers, **{tensor: self._add_constant(value) for tensor, value in variant.constants.items()}}
        setup = self._add_calls(variant.setup, addresses, allocator)
        return setup, self._add_calls(variant.calls, addresses, temporary_allocator or allocator)

    def _add_calls(
        self, calls: list[LoweredKernel], addresses: dict[Tensor, Address], allocator: BumpAllocator
    ) -> range:
        for call in calls:
            for tensor in call.kernel.arguments:
                if tensor not in addresses:
                    addresses[tensor] = allocator.allocate(tensor.nbytes)
            function = self.kernel_builder[call]
            name = function.name
            self.functions[name] = function
            arguments = tuple(addresses[tensor] for tensor in call.kernel.arguments)
            scratch = allocator.allocate(function.scratch_bytes * self.kernel_builder.threads).position
            self.steps.append(Step(name, name, arguments, function.tasks, scratch, function.scratch_bytes))
        return range(len(self.steps) - len(calls), len(self.steps))

    def _add_harness(
        self,
        define: Callable[..., Stage],
        sizes: tuple[Hashable, ...],
        addresses: list[Address],
        allocator: BumpAllocator,
    ) -> range:
        """Append the harness kernel `define(*sizes)`. `addresses` are those of its output, then of its inputs."""
        stage, variant = self.kernel_builder.build_harness(define, *sizes)
        buffers = dict(zip([stage.output, *stage.inputs], addresses, strict=True))
        setup, run = self._add_variant(variant, buffers, allocator)
        return range(setup.start, run.stop)

    def _add_fill(self, address: Address, tensor: Tensor, seed: int, scale: float, zero_fraction: float = 0) -> range:
        start = np.uint32(seed * 0x9E3779B9 % 2**32)  # widely spaced, so that tensors are uncorrelated
        addresses = [address, self._add_constant(np.array([start])), self._add_constant(np.array([scale], "float32"))]
        sizes = tensor.size, tensor.dtype, zero_fraction
        return self._add_harness(harness_kernels.define_random_fill, sizes, addresses, BumpAllocator())

    def _count_temporary_bytes(self, variant: Variant, buffers: Mapping[Tensor, Address]) -> int:
        """Return the bytes of intermediates and scratch that the calls of `variant` allocate."""
        dry_run, allocator = BenchmarkProgram(self.kernel_builder), BumpAllocator()
        dry_run._add_variant(variant, buffers, BumpAllocator(), allocator)
        return allocator.size

    def _add_constant(self, value: np.ndarray) -> Address:
        offset = len(self.weights)
        self.weights += value.tobytes() + bytes(-value.nbytes % ALIGNMENT)
        return Address("weights", offset)


def _compute_input_scale(stage: Stage, tensor: Tensor) -> float:
    """Return the scale of `tensor` that keeps a sum of products near 1, which avoids saturation and denormals."""
    for reduction in (member.reduction for member in stage.members):
        if reduction and tensor in reduction.tensors and len(reduction.tensors) > 1:
            return (9 / reduction.length) ** 0.25
    return 1

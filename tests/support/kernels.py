"""Runs a module with unaligned tensors next to guard pages, and with NaN-filled memory."""

import ctypes
import mmap
from dataclasses import dataclass, fields, replace

import numpy as np

from stridec import targets
from stridec.targets.cpu.description import Cpu

_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class SimulatedCpu(Cpu):
    instructions: tuple = ()  # those of the simulated processor, which `features` would not imply


def register_simulated_target(name, **changes):
    """Register a target with the vector width and registers of `name` but the host's instructions; return its name.

    LLVM splits or widens the vectors, so that the micro-kernels for `name` run on the host.
    """
    host, alias = (
        targets.find_target("native"),
        "-".join(["native-as", name, *(f"{key}={value}" for key, value in changes.items())]),
    )
    cpu = targets.find_target(name)
    emulated = tuple(replace(row, intrinsic=None) for row in cpu.instructions)
    simulated = SimulatedCpu(**{field.name: getattr(cpu, field.name) for field in fields(cpu)}, instructions=emulated)
    host_fields = {"architecture": host.architecture, "llvm_cpu": host.llvm_cpu, "features": host.features}
    targets.NAMED_CPUS[alias] = replace(simulated, name=alias, **host_fields, **changes)
    return alias


SIMULATED_AVX2 = register_simulated_target(
    "x86-avx2"
)  # for tests of what the cost model chooses, which must not depend on the host


def allocate_guarded(size, at_end):
    """Return `size` bytes of 0xFF (NaNs) with a guard page directly after them if `at_end`, else directly before."""
    rounded_size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, rounded_size + 2 * mmap.PAGESIZE), "uint8")
    memory[:] = 0xFF
    for guard in (0, mmap.PAGESIZE + rounded_size):
        assert _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (rounded_size - size) * at_end
    return memory[start : start + size]


def run_guarded(module, *inputs):
    """Return the outputs, after asserting that they are bitwise equal on one thread and on all threads."""
    runs = []
    for at_end, threads in ((True, module.manifest.threads), (False, 1)):
        specs = (*module.manifest.inputs, *module.manifest.outputs)
        tensors = [allocate_guarded(spec.bytes, at_end).view(spec.dtype).reshape(spec.shape) for spec in specs]
        for tensor, value in zip(tensors, inputs, strict=False):
            tensor[...] = value
        workspace = allocate_guarded(module.program.workspace_bytes, at_end)
        assert module.device.run_unchecked([t.ctypes.data for t in tensors], workspace.ctypes.data, threads) == 0
        runs.append([tensor.copy() for tensor in tensors[len(inputs) :]])
    for first, second in zip(*runs, strict=True):
        assert first.tobytes() == second.tobytes()
    return runs[0]


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def get_algorithms(module):
    return [call.decision.config.algorithm for call in module.report.calls]

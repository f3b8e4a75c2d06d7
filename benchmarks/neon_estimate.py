"""A static estimate of the NEON kernels' speed, without ARM hardware. Needs llvm-mca 19 and QEMU.

python benchmarks/neon_estimate.py [--kernels] [--target T]... [MODEL...]

The model is compiled as usual. Its assembly then gets a counter in every basic block, and runs once under
QEMU. llvm-mca gives each block's cycles, as if every load hit L1 and every branch were predicted. "Inner
loops" and "Whole kernels" are fractions of the FMA peak.
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import zoo

import stridec
from stridec.runtime.cpu_module import CpuModule
from stridec.schedules.algorithm import NotApplicableError
from stridec.targets.cpu.description import Cpu
from stridec.targets.cpu.machine_code import MachineCode, get_symbol_name
from stridec.targets.cpu.toolchain import Toolchain
from stridec.targets.execution import processes
from stridec.targets.platforms import HOST

LLVM_MCA = "llvm-mca-19"
ITERATIONS = 50  # filling the pipeline then adds under 1% to an inner loop

_BRANCH = re.compile(r"\t(b|b\.\w+|cbn?z|tbn?z|ret)\b")
_INCREMENT_COUNTER = """stp x0, x1, [sp, #-16]!
adrp x0, counts + {offset}
ldr x1, [x0, :lo12:counts + {offset}]
add x1, x1, #1
str x1, [x0, :lo12:counts + {offset}]
ldp x0, x1, [sp], #16"""
_SAVE_COUNTS = """#include <stdio.h>
unsigned long counts[{blocks}];
__attribute__((destructor)) static void save(void) {{
  fwrite(counts, sizeof counts, 1, fopen("{path}", "w"));
}}"""


@dataclass
class Block:
    function: str
    label: str
    instructions: list[str]
    executions: int = 0
    cycles: float = 0  # for one execution

    def count_matches(self, pattern: str) -> int:
        return sum(bool(re.search(pattern, instruction)) for instruction in self.instructions)

    @property
    def fma_count(self) -> int:
        return self.count_matches(r"^\tfmla\tv\d+\.4s")

    @property
    def is_inner_loop(self) -> bool:
        """Whether it is a GEMM inner loop: it branches to itself, has FMAs, and stores only spills."""
        is_loop = self.label and self.instructions[-1].endswith(self.label)
        return bool(is_loop and self.fma_count and not self.count_matches(r"^\tst\w+\t(?!.*\[sp)"))


def instrument_assembly(unit: str, functions: set[str], blocks: list[Block]) -> Iterator[str]:
    """Yield the lines of one assembly file with the counters added. Appends its blocks to `blocks`."""
    function, label, starts_block = "", "", True
    for line in unit.splitlines():
        if line.endswith(":"):
            label, starts_block = line[:-1], True
            if label in functions:
                function = label
                yield f".globl {get_symbol_name(function)}\n{get_symbol_name(function)}:"
        elif re.match(r"\t[a-z]", line):
            if starts_block:
                yield _INCREMENT_COUNTER.format(offset=8 * len(blocks))
                blocks.append(Block(function, label, []))
            blocks[-1].instructions.append(line)
            label, starts_block = "", bool(_BRANCH.match(line))
        yield line


def profile_blocks(module: stridec.Module, directory: Path) -> list[Block]:
    functions = {step.function for step in module.program.steps}
    blocks: list[Block] = []
    objects = []
    for unit in module.source("asm").split("\t.file\t")[1:]:
        source = "\n".join(instrument_assembly(f"\t.file\t{unit}", functions, blocks))
        assemble = [processes.ZIG, "clang", f"--target={module.manifest.triple}", f"-mcpu={module.target.llvm_cpu}"]
        objects.append(processes.run([*assemble, "-c", "-x", "assembler", "-", "-o", "-"], directory, source.encode()))
    saver = _SAVE_COUNTS.format(blocks=len(blocks), path=directory / "counts")
    Toolchain(module.manifest.triple, "musl").compile(saver, "saver.o", directory)
    code = MachineCode((*objects, (directory / "saver.o").read_bytes()))
    CpuModule(module.program, code, module.target, module.report)(np.ones(module.manifest.inputs[0].shape, "float32"))
    for block, executions in zip(blocks, np.fromfile(directory / "counts", "uint64"), strict=True):
        block.executions = int(executions)
    return [block for block in blocks if block.executions]


def estimate_block_cycles(blocks: list[Block], cpu: Cpu, directory: Path) -> None:
    regions = "".join("\n".join(["# LLVM-MCA-BEGIN", *block.instructions, "# LLVM-MCA-END\n"]) for block in blocks)
    options = ["--all-views=false", "--summary-view", f"--iterations={ITERATIONS}"]
    command = [LLVM_MCA, f"-mtriple={HOST.PLATFORM.triples[cpu.architecture]}", f"-mcpu={cpu.llvm_cpu}", *options]
    totals = re.findall(rb"Total Cycles: +(\d+)", processes.run(command, directory, regions.encode()))
    for block, total_cycles in zip(blocks, totals, strict=True):
        block.cycles = int(total_cycles) / ITERATIONS


def sum_cycles(blocks: list[Block]) -> float:
    return sum(block.executions * block.cycles for block in blocks)


def compute_peak_fraction(blocks: list[Block], cpu: Cpu) -> float:
    return sum(block.executions * block.fma_count for block in blocks) / cpu.fmas_per_cycle / (sum_cycles(blocks) or 1)


def find_gemm_functions(module: stridec.Module, blocks: list[Block]) -> dict[str, str]:
    """Map each function with M and N axes to the name of a layer that calls it."""
    with_inner_loop = {block.function for block in blocks if block.is_inner_loop}
    labels = {}
    for call, step in zip(module.report.calls, module.program.steps, strict=True):
        try:
            is_product = bool(call.problem.contraction.rows and call.problem.contraction.columns)
        except NotApplicableError:  # several layers in one kernel
            is_product = call.function in with_inner_loop
        if is_product:
            labels[call.function] = step.label
    return labels


def format_row(title: str, blocks: list[Block], cpu: Cpu, total_cycles: float) -> str:
    loops = [block for block in blocks if block.is_inner_loop]
    by_lane = sum(block.executions * block.count_matches(r"^\tfmla.*\]$") for block in loops)
    cells = (
        f"{compute_peak_fraction(loops, cpu):.0%}",
        f"{by_lane / (sum(block.executions * block.fma_count for block in loops) or 1):.0%}",
        sum(block.count_matches(r"\[sp\b") for block in loops),
        f"{compute_peak_fraction(blocks, cpu):.0%}",
        f"{sum_cycles(blocks) / total_cycles:.0%}",
    )
    return f"| {title} | {cpu.name} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "mobilenetv2_100"])
    parser.add_argument("--target", action="append", help="by default neoverse-n1 and cortex-a72")
    parser.add_argument("--kernels", action="store_true", help="add a row for each kernel")
    arguments = parser.parse_args()
    print("| GEMM layers of | Processor | Inner loops | By lane | Spills | Whole kernels | Of all cycles |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for model, target in product(arguments.models, arguments.target or ["neoverse-n1", "cortex-a72"]):
        module = stridec.compile(zoo.get_onnx_path(model), target=target, threads=1, cache=False)
        with processes.create_temporary_directory() as directory:
            blocks = profile_blocks(module, directory)
            estimate_block_cycles(blocks, module.target, directory)
        layers = find_gemm_functions(module, blocks)
        print(
            format_row(
                model, [block for block in blocks if block.function in layers], module.target, sum_cycles(blocks)
            )
        )
        for function in dict.fromkeys(block.function for block in blocks if arguments.kernels):
            subset = [block for block in blocks if block.function == function]
            print(
                format_row(
                    f"- {function}: {layers.get(function, 'no GEMM')}", subset, module.target, sum_cycles(blocks)
                )
            )


if __name__ == "__main__":
    main()

"""Lowered TIR to machine code: TVM writes LLVM IR, and clang compiles it.

TVM can emit object code itself, but only on one core, and its unrolling of loops beyond the schedules' cannot be
disabled, which multiplies compile time and code size.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from stridec.targets.cpu.description import Cpu, can_run_on_cortex_a53
from stridec.targets.cpu.machine_code import UNNAMED_FUNCTION, get_symbol_name
from stridec.targets.execution import processes
from stridec.targets.patching import apply_patches
from stridec.targets.platforms import HOST, Platform

_CLANG_OPTIONS = ("-O2", "-fPIC", "-fno-unroll-loops", "-fno-vectorize", "-fno-slp-vectorize", "-w")

# On AArch64, LLVM's scheduler hoists loads until a tile that fits the registers spills. On x86 it helps.
_ARCHITECTURE_OPTIONS = {"aarch64": ("-mllvm", "-enable-misched=false")}

# Each pattern starts with a literal, which makes the search ten times as fast.
_PATCHES = (
    (r"\ndefine dllexport", "\ndefine hidden", ""),
    # TVM's own float16 conversions would override the toolchain's.
    (r"\ndefine weak (?s:.*?)\n}", "", r"\ndefine .*@__(trunc|extend|gnu_)"),
    # TVM's branch weights imply 2**20 iterations per loop, so the register allocator would favour the deepest loop
    # over the hottest. Use the trip count if it is constant, and 15 otherwise.
    (
        r"(icmp slt i64 %\S+, (\d{1,9})\b.*\n  br .*!prof )!\d+",
        r'\1!{!"branch_weights", i32 \2, i32 1}',
        r"icmp .*, \d{1,9}\b.*\n.*label %for_body",
    ),
    (r'"branch_weights", i32 1048576', '"branch_weights", i32 15', "branch_weights"),
    # Integers wrap around as in NumPy, except scalar int64, the index type.
    (r" n(?:uw |sw (?=<|i32))", " ", r"= (?:add|sub|mul) (?:n\w+ )+(?:<|i32)"),
    (r"    #dbg_.*\n", "", ""),
    (r'"Debug Info Version"', '"No Debug Info"', ""),  # LLVM then drops the remaining debug info
    (r'"target-cpu"', 'nounwind "no-builtins" "target-cpu"', ""),  # loops must not be replaced by memset calls
)


def compile_function(function: tirx.PrimFunc, cpu: Cpu, platform: Platform) -> bytes:
    """Return an object that defines `UNNAMED_FUNCTION`. Thread-safe, and mostly runs without the GIL.

    `function` must be fully lowered: pointer and integer parameters, explicit vectors, serial loops.
    """
    return _run_clang(generate_llvm_ir(UNNAMED_FUNCTION, function, cpu, platform), cpu, platform, "-c")


def generate_assembly(functions: Mapping[str, tirx.PrimFunc], cpu: Cpu, platform: Platform) -> str:
    def assemble(name: str) -> bytes:
        llvm_ir = generate_llvm_ir(name, functions[name], cpu, platform)
        return _run_clang(llvm_ir, cpu, platform, "-S", "-fno-verbose-asm")

    with ThreadPoolExecutor(HOST.count_usable_cores()) as workers:
        return b"".join(workers.map(assemble, functions)).decode().replace(get_symbol_name(""), "")


def generate_llvm_ir(name: str, function: tirx.PrimFunc, cpu: Cpu, platform: Platform) -> str:
    features = [f"+{feature}" for feature in cpu.features]
    if cpu.architecture == "aarch64":
        features.append("+reserve-x18")  # Android keeps its shadow stack there
    if can_run_on_cortex_a53(cpu.architecture, cpu.features):
        features.append("+fix-cortex-a53-835769")  # a nop between a memory access and a 64-bit multiply-add
    triple = platform.triples[cpu.architecture]
    target = tvm.target.Target(
        {"kind": "llvm", "mtriple": triple, "mcpu": cpu.llvm_cpu, "mattr": features, "opt-level": 0}
    )
    module = tvm.IRModule({name: function.with_attr({"global_symbol": get_symbol_name(name), "target": target})})
    return apply_patches(codegen_build(module, target).inspect_source("ll"), _PATCHES)


def _run_clang(llvm_ir: str, cpu: Cpu, platform: Platform, *options: str) -> bytes:
    with processes.create_temporary_directory() as directory:
        command = [processes.ZIG, "clang", f"--target={platform.triples[cpu.architecture]}", *_CLANG_OPTIONS, *options]
        command += _ARCHITECTURE_OPTIONS.get(cpu.architecture, ())
        (directory / "input.ll").write_text(llvm_ir)  # writing to a pipe would acquire the GIL for every 4 KB
        processes.run([*command, "input.ll", "-o", "output"], directory)
        return (directory / "output").read_bytes()

"""AArch64 artifacts have the workarounds for Cortex-A53 errata 843419 and 835769."""

import struct
from dataclasses import replace

import pytest
from tvm import te

import stridec
from stridec.runtime.cpu_module import CpuModule
from stridec.targets.cpu.machine_code import MachineCode, get_symbol_name
from stridec.targets.execution import processes
from support.fixture_modules import build_fixture_module
from support.tools import run_tool

# The sequence of erratum 843419: `adrp` at page offset 0xff8, a load, and then a load relative to that page.
AFFECTED_KERNEL = f"""
.balign 4096
.space 0xff8
.globl {get_symbol_name("affected")}
.hidden {get_symbol_name("affected")}
{get_symbol_name("affected")}:
  adrp x9, value
  ldr x10, [sp, #1968]
  ldr x11, [x9, :lo12:value]
  ret
.data
.balign 8
value: .quad 0
"""
SECOND_INSTRUCTION = struct.pack("<I", 0xF943DBEA)
BRANCH_OPCODE = 0b000101


def create_affected_module(directory):
    command = [processes.ZIG, "clang", "--target=aarch64-linux-gnu", "-c", "-x", "assembler", "-", "-o", "affected.o"]
    processes.run(command, directory, AFFECTED_KERNEL.encode())
    base = build_fixture_module("cortex-a53")
    program = replace(base.program, steps=(replace(base.program.steps[0], function="affected"),))
    return CpuModule(program, MachineCode(((directory / "affected.o").read_bytes(),)), base.target, base.report)


def is_patched(path):
    """Whether the linker has replaced the sequence's last load with a branch."""
    content = path.read_bytes()
    return struct.unpack_from("<I", content, content.index(SECOND_INSTRUCTION) + 4)[0] >> 26 == BRANCH_OPCODE


@pytest.mark.parametrize(
    "cc", [None, f"{processes.ZIG} cc -target aarch64-linux-musl -mcpu=baseline+fix_cortex_a53_835769"]
)
def test_the_shared_library_and_the_runner_are_patched(tmp_path, cc):
    output_directory = tmp_path / "a b"
    create_affected_module(tmp_path).export(output_directory, libc="musl", cc=cc)
    assert is_patched(output_directory / "libmodel.so") and is_patched(output_directory / "model_runner")
    assert not is_patched(output_directory / "libmodel.a")


def test_the_build_files_enable_the_fix_when_linking_the_static_library(tmp_path):
    create_affected_module(tmp_path).export(tmp_path, libc="none")
    compiler = (
        f"{processes.ZIG} clang --target=aarch64-linux-gnu -nostdlib -Wl,--entry=model_run --ld-path={tmp_path}/ld"
    )
    for name, command in (("ld", f"{processes.ZIG} ld.lld"), ("cc", compiler)):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (tmp_path / name).chmod(0o755)
    flags = run_tool("pkg-config", "--libs", "model", env={"PKG_CONFIG_PATH": str(tmp_path)}).split()
    run_tool("./cc", *flags, "-o", "linked", cwd=tmp_path)
    assert is_patched(tmp_path / "linked")

    (tmp_path / "main.c").write_text("int main(void) { return 0; }")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.19)
        project(app C)
        find_package(model REQUIRED PATHS .)
        add_executable(app main.c)
        target_link_libraries(app PRIVATE model::model)
    """)
    run_tool("cmake", "-B", "build", "-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_C_COMPILER={tmp_path}/cc", cwd=tmp_path)
    run_tool("cmake", "--build", "build", cwd=tmp_path)
    assert is_patched(tmp_path / "build/app")


@pytest.mark.parametrize(("target", "expected"), [("cortex-a53", True), ("cortex-a72", True), ("cortex-a76", False)])
def test_kernels_that_can_run_on_an_a53_separate_a_multiply_add_from_a_load(target, expected):
    a, b = (te.placeholder((1,), "int64", name) for name in "ab")
    module = stridec.build([a, b], te.compute((1,), lambda i: a[i] * a[i] + b[i]), target=target)
    assert ("\tnop" in module.source("asm")) == expected

from pathlib import Path

import pytest

from stridec.targets.cpu.toolchain import Toolchain
from support.fixture_modules import build_fixture_module
from support.tools import run_tool

TEST_DIRECTORY = Path(__file__).parent


@pytest.mark.parametrize("target", ["native", "aarch64-neon", "armv7-neon"])
def test_tasks_run_in_the_callers_fp_mode_and_the_workers_mode_is_restored(tmp_path, target):
    module = build_fixture_module(target)
    module.export(tmp_path)
    is_foreign = module.manifest.foreign
    toolchain = Toolchain(module.manifest.triple, "musl" if is_foreign else "glibc")
    arguments = [
        "-I.",
        f"-I{TEST_DIRECTORY}",
        str(TEST_DIRECTORY / "fp_mode.c"),
        "libmodel.a",
        *["-static"] * is_foreign,
    ]
    toolchain.link(arguments, "main", tmp_path)
    emulator = [f"qemu-{module.target.architecture.removesuffix('v7a')}"] * is_foreign
    assert run_tool(*emulator, "./main", cwd=tmp_path) == ""

"""An emulated GPU: exports and their loader run unchanged, on the driver and nvcc in emulator/."""

import ctypes
import os
import tempfile
from functools import cache
from pathlib import Path

import pytest

from support.tools import require_tool, run_tool

EMULATOR_DIRECTORY = Path(__file__).with_name("emulator")


class Counters(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in [
            "kernels",
            "bank_conflicts",
            "shared_accesses",
            "graphs_built",
            "graph_launches",
            "bytes_copied",
            "live_handles",
            "launches_until_failure",
        ]
    )


@cache
def find_real_nvcc():
    return require_tool("nvcc")


@cache
def build_emulated_driver():
    """Build libcuda.so.1, and return its temporary directory, which exists until this process exits."""
    directory = tempfile.TemporaryDirectory(prefix="stridec-emulator-")
    options = "-O1 -w -shared -Xcompiler -fPIC -Xlinker -soname,libcuda.so.1 -cudart none"
    sources = (EMULATOR_DIRECTORY / file for file in ("driver.cc", "kernels.cc"))
    run_tool(find_real_nvcc(), *options.split(), *sources, "-o", "libcuda.so.1", cwd=directory.name)
    return directory


@cache
def load_driver():
    """Load the emulated driver, so that later loads of libcuda.so.1 in this process resolve to it."""
    return ctypes.CDLL(f"{build_emulated_driver().name}/libcuda.so.1", ctypes.RTLD_GLOBAL)


def get_emulator_environment():
    """Return the environment variables that make a subprocess use the emulator."""
    return {
        "PATH": f"{EMULATOR_DIRECTORY}:{os.environ['PATH']}",
        "LD_PRELOAD": f"{build_emulated_driver().name}/libcuda.so.1",
    }


@pytest.fixture
def gpu(monkeypatch):
    """Yield the emulator's counters, reset to zero. Asserts on teardown that no kernel had a bank conflict."""
    counters = Counters.in_dll(load_driver(), "counters")
    monkeypatch.setenv("PATH", get_emulator_environment()["PATH"])
    for name, _ in Counters._fields_:
        if name != "live_handles":
            setattr(counters, name, 0)
    yield counters
    assert counters.bank_conflicts == 0

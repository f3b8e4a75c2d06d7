"""Kernels are built concurrently and cached singly, with no effect on the result or on the calling process."""

import gc
import io
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info

import stridec
from stridec.diagnostics import console
from stridec.driver.cpu_backend import CpuBackend
from stridec.lowering import scheduling
from stridec.targets.platforms import HOST
from support.small_models import save_classifier
from support.tools import wait_until


@pytest.fixture
def compile_model(tmp_path):
    def compile_with(scale=1, **options):
        path = save_classifier(tmp_path / f"{threading.get_ident()}-{scale}.onnx", scale)
        return stridec.compile(path, **{"target": "x86-avx2", "threads": 1} | options)

    return compile_with


@pytest.fixture
def compiled_kernels(tmp_path, monkeypatch):
    """Enable the cache, and return a list with one item for each kernel that is compiled."""
    monkeypatch.setenv("STRIDEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("STRIDEC_CACHE_MB")
    monkeypatch.setattr(stridec, "_IMPORTED_AT", time.time())
    calls, compile_kernel = [], CpuBackend.compile_kernel
    monkeypatch.setattr(CpuBackend, "compile_kernel", lambda *args: calls.append(1) or compile_kernel(*args))
    return calls


def get_process_state():
    pool_sizes = {library["filepath"]: library["num_threads"] for library in threadpool_info()}
    return set(threading.enumerate()), gc.get_threshold(), sys.getswitchinterval(), pool_sizes


def test_retrained_model_reuses_every_kernel(compile_model, compiled_kernels):
    kernel_count = len(compile_model().code.objects)
    retrained = compile_model(scale=2)
    assert len(compiled_kernels) == kernel_count > 1
    uncached = compile_model(scale=2, cache=False)
    assert len(compiled_kernels) == 2 * kernel_count
    assert (retrained.program, retrained.code) == (uncached.program, uncached.code)
    for stage in ("tir", "asm"):
        assert retrained.source(stage) == uncached.source(stage)


@pytest.mark.parametrize("options", [{"target": "x86-sse2"}, {"threads": 2}])
def test_kernels_are_not_shared_between_options(compile_model, compiled_kernels, options):
    kernel_count = sum(len(module.code.objects) for module in (compile_model(), compile_model(**options)))
    assert len(compiled_kernels) == kernel_count


def test_corrupt_kernel_entry_is_rebuilt(compile_model, compiled_kernels, tmp_path):
    expected = compile_model().code
    entry = next((tmp_path / "cache").glob("kernel-*"))
    entry.write_bytes(entry.read_bytes()[:-99])
    assert compile_model(scale=2).code == expected and len(compiled_kernels) == len(expected.objects) + 1


def test_first_kernel_is_compiled_before_the_last_stage_is_scheduled(compile_model, compiled_kernels, monkeypatch):
    build_problems = scheduling.build_problems

    def wait_between_problems(*arguments):
        for problem in build_problems(*arguments):
            yield problem
            assert wait_until(lambda: compiled_kernels)

    monkeypatch.setattr(scheduling, "build_problems", wait_between_problems)
    compile_model()


def test_code_is_independent_of_core_count_and_concurrent_compilations(compile_model, monkeypatch):
    monkeypatch.setattr(HOST, "count_usable_cores", lambda: 1)
    expected, state = compile_model().code, get_process_state()
    monkeypatch.setattr(HOST, "count_usable_cores", lambda: 8)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: compile_model().code, range(4))) == [expected] * 4
    assert get_process_state() == state


@pytest.mark.parametrize("error", [stridec.Error("clang failed"), KeyboardInterrupt()])
def test_failed_build_raises_and_restores_the_process_state(compile_model, monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(CpuBackend, "compile_kernel", raise_error)
    state = get_process_state()
    with pytest.raises(type(error)):
        compile_model()
    assert get_process_state() == state


def test_progress_bar_counts_kernels_only_on_a_terminal(compile_model, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "_PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(console, "_get_error_console", lambda: console._create_console(stderr=True))
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    kernel_count = len(compile_model().code.objects)
    assert not stderr.getvalue()

    def compile_once_shown(*_):
        assert wait_until(lambda: re.search(rf"Building kernels: \d+ of {kernel_count}", stderr.getvalue()))
        return b""

    stderr.isatty = lambda: True
    monkeypatch.setattr(CpuBackend, "compile_kernel", compile_once_shown)
    compile_model()

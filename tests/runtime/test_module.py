import gc
import os
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import stridec
from stridec.targets import find_target
from stridec.targets.execution import memory
from support.fixture_modules import assert_fixture_results, build_fixture_module, create_fixture_inputs
from support.tools import wait_until

X, B = create_fixture_inputs()


@pytest.fixture(scope="module")
def module():
    return build_fixture_module()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def copy_misaligned(array):
    copy = np.zeros(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def view_read_only(array):
    return np.broadcast_to(array, array.shape)


def copy_strided(array):
    return np.repeat(array, 2, axis=1)[:, ::2]


def copy_byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


CONVERSIONS = [np.copy, np.asfortranarray, copy_strided, copy_misaligned, copy_byte_swapped, memoryview, OnlyDLPack]


@pytest.mark.parametrize("convert", [*CONVERSIONS, view_read_only, np.ndarray.tolist, np.ma.asarray])
def test_an_input_may_be_any_array_like(module, convert):
    assert_fixture_results(module(convert(X), B), X, B)


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_out_may_be_any_writable_array_and_is_returned(module, convert):
    out = convert(np.zeros_like(X)), np.zeros((), "float32")
    y, total = module(X, B, out=out)
    assert y is out[0] and total is out[1]
    assert_fixture_results((np.from_dlpack(y) if convert is OnlyDLPack else y, total), X, B)


def test_inputs_by_name(module):
    assert_fixture_results(module(b=B, x=X), X, B)
    assert_fixture_results(module(X, b=B), X, B)
    assert_fixture_results(build_fixture_module(names=("self", "in/0:1", "y", "t"))(**{"in/0:1": B, "self": X}), X, B)


@pytest.mark.parametrize("shift", [0, 1, 5])
def test_out_may_overlap_an_input(module, shift):
    block = np.zeros(B.size + shift, "float32")
    b, y = block[: B.size].reshape(B.shape), block[shift:].reshape(B.shape)
    b[...] = B
    assert_fixture_results(module(X, b, out=(y, np.zeros((), "float32"))), X, B)


TOTAL = np.zeros((), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda module: module(X), "'b' is missing"),
        (lambda module: module(X, B, B), "3 were given"),
        (lambda module: module(X, x=X), "'x' was given twice"),
        (lambda module: module(X, B, c=B), "'c' is not among them"),
        (lambda module: module(X.T, B), r"'x' must be float32 \(13, 16\), not float32 \(16, 13\)"),
        (lambda module: module(X, B.astype("float64")), "'b' must be float32 .* not float64"),
        (lambda module: module(X, None), "not object"),
        (lambda module: module(X, [[1], [2, 3]]), "'b' cannot be read from this list"),
        (lambda module: module(X, B, out=X.copy()), "out= has 1"),
        (lambda module: module(X, B, out=(view_read_only(X), TOTAL)), "'y' cannot be written"),
        (lambda module: module(X, B, out=(X.copy(), np.float32(0))), "'total' cannot be written"),
        (lambda module: module(X, B, out=(X[1:], TOTAL)), r"'y' must be .* not float32 \(12, 16\)"),
        (lambda module: module(X, B, out=(y := X.copy(), y[0, 0, ...])), "same memory to 'y' and 'total'"),
        (lambda module: module.time(X, B, threads=4), "threads=4, but .* 1 to 3"),
        (lambda module: module.time(X, B, repeat=0), "repeat=0"),
        (lambda module: module.on("telnet://board"), "cannot run on 'telnet://board'"),
    ],
)
def test_an_invalid_call_raises_a_specific_error(module, call, message):
    with pytest.raises(stridec.Error, match=message):
        call(module)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_the_c_entry_stays_inside_its_workspace_for_any_thread_count(module, threads):
    size = module.manifest.workspace_bytes
    workspace, results = memory.allocate_aligned(size + 1024), [np.empty_like(X), TOTAL.copy()]
    workspace[:] = 0xFF
    addresses = [array.ctypes.data for array in (X, B, *results)]
    for _ in range(200):
        assert module.device.run_unchecked(addresses, workspace.ctypes.data, threads) == 0
    assert_fixture_results(results, X, B)
    assert (workspace[size:] == 0xFF).all()


def test_each_step_is_timed_within_a_run(module):
    timing = module.time(X, B, repeat=4, threads=2, steps=True)
    assert module.manifest.steps == ("scale", "y", "total")
    assert np.shape(timing.steps) == (4, 3) and timing.threads == 2
    np.testing.assert_allclose(np.sum(timing.steps, axis=1), timing.runs)


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_hundred_thousand_calls_from_four_threads_are_correct_and_do_not_leak(module):
    def call(seed, count):
        x, b = create_fixture_inputs(seed)
        assert_fixture_results(first := module(x, b), x, b)
        return all(module(x, b)[1] == first[1] for _ in range(count))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(call, range(4), [1000] * 4))
        before = get_resident_bytes()
        assert all(callers.map(call, range(4), [25_000] * 4))
    assert get_resident_bytes() - before < 1 << 20  # ten bytes a call


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_on_threads_of_its_own(module):
    module.time(X, B, threads=3)
    if (child := os.fork()) == 0:
        status = 1
        try:
            module.time(X, B, threads=3)
            assert_fixture_results(module(X, B), X, B)
            status = int(len(os.listdir("/proc/self/task")) < 3)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_a_module_leaks_no_mapping_thread_or_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    threads = set(os.listdir("/proc/self/task"))
    module = build_fixture_module()
    module.time(X, B, threads=3)
    workers = set(os.listdir("/proc/self/task")) - threads
    assert len(workers) == 2 and str(tmp_path) in Path("/proc/self/maps").read_text()
    device_reference = weakref.ref(module.device)
    del module
    assert device_reference() is None and not list(tmp_path.iterdir())
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert wait_until(lambda: not workers & set(os.listdir("/proc/self/task")))


def test_a_library_for_a_newer_processor_is_rejected():
    if find_target("native").architecture != "x86_64" or "avx512f" in find_target("native").features:
        pytest.skip("needs an x86 processor without AVX-512")
    with pytest.raises(stridec.Error, match=r"compiled for x86-avx512, which needs .*avx512f"):
        build_fixture_module("x86-avx512")(X, B)


def test_explain_and_source_come_from_the_report(module):
    assert (module.explain(), module.source("tir")) == ("three steps", "the tir")

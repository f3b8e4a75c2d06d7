"""CUDA exports: built by the real nvcc, and run on the emulator."""

import ctypes
import shutil
import sys
from functools import cache

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.targets.cuda.loader import Context, call_driver
from support.gpu import find_real_nvcc, get_emulator_environment
from support.graphs import assert_close, randn
from support.tools import run_tool

X, W = randn(40, 16), randn(32, 16)


@cache
def build_dense(activation=ops.relu):
    x, w = te.placeholder(X.shape, name="x"), te.placeholder(W.shape, name="w")
    return stridec.build([x], activation(ops.dense(x, w)), constants={w: W}, target="cuda-sm90", algorithm="direct")


def test_nvcc_builds_an_export_and_a_c_program_links_two_models(tmp_path):
    """Without a driver, a run returns the CUDA runtime's error code."""
    build_dense().export(tmp_path, "first", cc=find_real_nvcc())
    build_dense(ops.sigmoid).export(tmp_path, "second", cc=find_real_nvcc())
    (tmp_path / "main.c").write_text("""
        #include "first.h"
        #include "second.h"
        #include <stdio.h>
        int main(void) {
            float *dummy = (float *)4096;
            int unaligned = second_run(dummy, dummy + 1, dummy, dummy, NULL);
            printf("%d %s; ", unaligned, second_error_string(unaligned));
            printf("%d", first_run(dummy, dummy, dummy, dummy, NULL) > 1);
            return first_fingerprint() != FIRST_FINGERPRINT;
        }""")
    run_tool("gcc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-c", "main.c", cwd=tmp_path)
    run_tool(find_real_nvcc(), "main.o", "libfirst.a", "libsecond.a", "-o", "main", cwd=tmp_path)
    assert run_tool(tmp_path / "main", env={"CUDA_VISIBLE_DEVICES": ""}) == "1 invalid argument; 1"
    run_tool(find_real_nvcc(), "-arch=sm_90", "first_example.cu", "libfirst.a", "-o", "example", cwd=tmp_path)
    assert ctypes.CDLL(str(tmp_path / "libfirst.so")).first_run


def test_the_loader_builds_and_runs_a_source_only_export_with_only_numpy(gpu, tmp_path, monkeypatch):
    emulator_environment = get_emulator_environment()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=r"nvcc.*net_loader.py --build"):
        patch.setenv("PATH", "")
        build_dense().export(tmp_path, "net")
    assert not (tmp_path / "libnet.so").exists()
    np.save(tmp_path / "x.npy", X)
    script = """if True:
        import sys
        sys.modules.update(stridec=None, tvm=None, ml_dtypes=None)  # which makes importing them fail
        import numpy, net_loader
        numpy.save("y.npy", net_loader.load()(numpy.load("x.npy")))"""
    run_tool(sys.executable, "-c", script, cwd=tmp_path, env=emulator_environment)
    assert_close(np.load(tmp_path / "y.npy"), np.maximum(X @ W.T, 0))
    assert "a run" in run_tool(
        sys.executable, tmp_path / "net_loader.py", "--steps", "--repeat", "2", env=emulator_environment
    )

    loaded = stridec.load(tmp_path)
    assert_close(loaded(X), np.maximum(X @ W.T, 0))
    assert loaded.explain() == build_dense().explain()


def test_a_mismatched_library_or_weights_file_is_rejected(gpu, tmp_path):
    build_dense().export(tmp_path / "a")
    build_dense(ops.sigmoid).export(tmp_path / "b", build=False)
    shutil.copy(tmp_path / "a" / "libmodel.so", tmp_path / "b")
    with pytest.raises(stridec.Error, match="built from another export"):
        stridec.load(tmp_path / "b")
    (tmp_path / "a" / "model.weights").write_bytes(b"")
    with pytest.raises(stridec.Error, match=r"model\.weights has changed"):
        stridec.load(tmp_path / "a")


def test_a_failing_compiler_leaves_no_directory(tmp_path):
    with pytest.raises(stridec.Error, match="false failed"):
        build_dense().export(tmp_path / "out", cc="false")
    assert not (tmp_path / "out").exists()


def test_the_c_entry_only_enqueues_and_returns_every_error(gpu, tmp_path):
    build_dense().export(tmp_path)
    library, context = ctypes.CDLL(str(tmp_path / "libmodel.so")), Context(0)
    library.model_run.argtypes = [ctypes.c_void_p] * 5
    arrays = (np.fromfile(tmp_path / "model.weights", "uint8"), X, np.zeros((40, 32), "f"), np.zeros(64, "uint8"))
    with context.activate():
        stream, addresses = context.create_stream(), [context.allocate(array.nbytes) for array in arrays]
        for address, array in zip(addresses, arrays, strict=True):
            call_driver("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, stream)
        for index in range(4):
            for invalid_address in (0, addresses[index] + 4):
                assert library.model_run(*addresses[:index], invalid_address, *addresses[index + 1 :], stream) == 1
        gpu.launches_until_failure = 1
        assert library.model_run(*addresses, stream) == 701

        handles = gpu.live_handles
        assert (library.model_run(*addresses, stream), gpu.kernels, gpu.live_handles) == (0, 0, handles)
        call_driver("cuMemcpyDtoHAsync_v2", arrays[2].ctypes.data, addresses[2], arrays[2].nbytes, stream)
        call_driver("cuStreamSynchronize", stream)
    context.close()
    assert_close(arrays[2], np.maximum(X @ W.T, 0))

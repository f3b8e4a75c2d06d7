"""Calling a GPU module, against the emulator's driver."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from tvm import te

import stridec
from stridec import ops
from stridec.targets.cuda.loader import call_driver, query_driver
from support.frameworks import MockFramework
from support.graphs import assert_close, randn

X, W = randn(12, 12), randn(12, 12, seed=1)
parametrize_framework = pytest.mark.parametrize("name", ["torch", "cupy"])


def build_module(**options):
    """Two kernels, with a tensor in the workspace between them."""
    x, w = te.placeholder(X.shape, name="x"), te.placeholder(W.shape, name="w")
    return stridec.build([x], ops.dense(ops.dense(x, w), w), constants={w: W}, target="cuda-sm90", **options)


get_cached_module = cache(build_module)


def compute_expected(x):
    return x @ W.T @ W.T


def test_numpy_calls_replay_one_graph(gpu):
    module = get_cached_module()
    module(X)
    graph_count = gpu.graphs_built
    for x in (X.T, 2 * X, X.tolist()):
        assert_close(module(x=x), compute_expected(np.float32(x)))
    assert gpu.graphs_built == graph_count and gpu.graph_launches == 4


@parametrize_framework
def test_gpu_arrays_need_no_copy_or_synchronization(gpu, monkeypatch, name):
    module, framework = get_cached_module(), MockFramework(name, monkeypatch)
    module(X)
    gpu.bytes_copied = gpu.kernels = gpu.graphs_built = 0
    x, out = framework.create_array(X), framework.create_array(np.zeros_like(X))
    assert all(module(x, out=out) is out for _ in range(3))
    assert (gpu.kernels, gpu.graphs_built) == (0, 1)
    assert_close(out.get(), compute_expected(X))
    assert_close(module(x=x).get(), compute_expected(X))
    assert gpu.bytes_copied == 0


@parametrize_framework
def test_strided_misaligned_or_aliased_arrays_are_copied(gpu, monkeypatch, name):
    module, framework = get_cached_module(), MockFramework(name, monkeypatch)
    interleaved = framework.create_array(np.repeat(X, 2, axis=1))
    module(interleaved[:, ::2], out=interleaved[:, 1::2])
    assert_close(interleaved.get()[:, 1::2], compute_expected(X))
    misaligned = framework.create_array(np.append(np.float32(0), X))
    misaligned = type(misaligned)(misaligned.memory[1:].reshape(X.shape))
    assert_close(module(misaligned).get(), compute_expected(X))
    aliased = framework.create_array(X)
    assert_close(module(aliased, out=aliased).get(), compute_expected(X))
    assert_close(module(framework.create_array(X), out=np.empty_like(X)), compute_expected(X))


def test_a_call_on_another_stream_waits_for_the_workspace(gpu, monkeypatch):
    module, framework = get_cached_module(), MockFramework("cupy", monkeypatch)
    first = module(framework.create_array(X))
    framework.use_new_stream()
    assert_close(module(first).get(), compute_expected(compute_expected(X)))


def test_the_callers_own_graph_can_capture_a_call(gpu, monkeypatch):
    module, framework, results = get_cached_module(), MockFramework("torch", monkeypatch), []
    module(X)
    x = framework.create_array(np.zeros_like(X))
    with framework.context.activate():
        graph = framework.context.capture_graph(framework.stream, lambda: results.append(module(x)))
        x.memory[...] = X
        call_driver("cuGraphLaunch", graph, framework.stream)
        with pytest.raises(stridec.Error, match="every argument must be on the GPU"):
            framework.context.capture_graph(framework.stream, lambda: module(x, out=np.empty_like(X)))
    assert_close(results[0].get(), compute_expected(X))


def test_the_graph_cache_is_bounded(gpu, monkeypatch):
    module, framework = get_cached_module(), MockFramework("cupy", monkeypatch)
    inputs, out = [framework.create_array(X) for _ in range(140)], framework.create_array(X)
    handles = []
    for x in inputs:
        module(x, out=out)
        handles.append(gpu.live_handles)
    assert handles[70] == handles[-1]
    assert_close(out.get(), compute_expected(X))


def test_a_model_binds_to_the_gpu_of_its_first_arrays_and_frees_its_handles(gpu, monkeypatch):
    second = MockFramework("cupy", monkeypatch, ordinal=1)
    x, out, other_gpu_array = (
        second.create_array(X),
        second.create_array(X),
        MockFramework("torch", monkeypatch).create_array(X),
    )
    gc.collect()
    before, module = gpu.live_handles, build_module(accumulate=True)
    assert_close(module(x, out=out).get(), X + compute_expected(X))
    assert_close(module(X, out=X.copy()), X + compute_expected(X))
    assert query_driver("cuCtxGetCurrent") == 0
    with pytest.raises(stridec.Error, match="on GPU 1, and an array on GPU 0"):
        module(other_gpu_array, out=out)
    del module
    gc.collect()
    assert gpu.live_handles == before


def test_tensors_with_no_elements_need_no_kernel(gpu):
    x = te.placeholder((0, 3))
    assert stridec.build([x], ops.relu(x), target="cuda-sm80")(np.zeros((0, 3), "f")).shape == (0, 3)
    assert gpu.kernels == 0


def test_calls_from_several_threads(gpu):
    module, inputs = get_cached_module(), [randn(12, 12, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(module, inputs), strict=True):
            assert_close(y, compute_expected(x))


def test_a_launch_that_fails_is_an_error_and_the_next_call_works(gpu, monkeypatch):
    module, x = get_cached_module(), MockFramework("cupy", monkeypatch).create_array(X)
    gpu.launches_until_failure = 2
    with pytest.raises(stridec.Error, match="CUDA error 701"):
        module(x)
    assert_close(module(x).get(), compute_expected(X))


@parametrize_framework
def test_errors_name_the_invalid_argument(gpu, monkeypatch, name):
    module, framework = get_cached_module(), MockFramework(name, monkeypatch)
    x = framework.create_array(X)
    for call, message in [
        (lambda: module(framework.create_array(X[:5])), r"input 'x' must be float32 \(12, 12\), not float32 \(5, 12\)"),
        (lambda: module(x, out=framework.create_array(X.astype(float))), "output .* not float64"),
        (lambda: module(x, out=X.tobytes()), "cannot be written"),
        (lambda: module(x, out=(x, x)), "out= has 2"),
        (lambda: module(x, x), "the inputs are"),
        (lambda: module(z=x), "the inputs are"),
    ]:
        with pytest.raises(stridec.Error, match=message):
            call()


def test_timing_reports_each_kernel_of_each_run(gpu):
    module = get_cached_module()
    assert np.shape(module.time(X, repeat=3, steps=True).steps) == (3, len(module.manifest.steps))
    assert len(module.time(X, repeat=2).runs) == 2


def test_training_keeps_its_state_on_the_gpu_and_matches_the_cpu(gpu):
    x, w, d = (te.placeholder((4, 3, 6, 6)), te.placeholder((8, 3, 3, 3), name="w"), te.placeholder((5, 32), name="d"))
    y = ops.dense(ops.reshape(ops.max_pool(ops.relu(ops.conv(x, w)), 2), (4, 32)), d)
    settings = {"inputs": [x], "constants": {w: randn(8, 3, 3, 3) / 5, d: randn(5, 32) / 5}, "loss": "cross_entropy"}
    step, reference = (
        stridec.train_step(y, **settings, optimizer=stridec.SGD(0.05, momentum=0.9), target=target)
        for target in ("cuda-sm80", "native")
    )
    batch = randn(4, 3, 6, 6), np.array([0, 4, 2, 1])

    def measure_step_copy_bytes():
        gpu.bytes_copied = 0
        assert step(*batch) == pytest.approx(reference(*batch), rel=1e-5)
        return gpu.bytes_copied

    measure_step_copy_bytes()
    min_bytes = measure_step_copy_bytes()
    assert min_bytes == batch[0].nbytes + batch[1].nbytes + 4 + 4  # and the learning rate and the loss
    view = step.parameters["w"]
    view *= 0.5
    reference.parameters["w"][...] *= 0.5
    assert measure_step_copy_bytes() > min_bytes
    assert_close(view, reference.parameters["w"])
    del view
    step.time(*batch, repeat=1)
    measure_step_copy_bytes()
    assert measure_step_copy_bytes() == min_bytes
    reference.parameters["d"][...] = 0
    step.state = reference.state
    measure_step_copy_bytes()


def test_dropout_and_an_invalid_label_match_the_cpu(gpu, tmp_path):
    x, w, *statistics = (
        te.placeholder(X.shape),
        te.placeholder(W.shape, name="w"),
        *(te.placeholder((12,), name=n) for n in "mv"),
    )
    y = ops.dropout(ops.batch_norm(ops.dense(x, w), *statistics))
    settings = {
        "constants": {w: W} | dict.fromkeys(statistics, np.ones(12, "f")),
        "loss": "cross_entropy",
        "optimizer": "adam",
    }
    step, reference = (stridec.train_step(y, inputs=[x], **settings, target=name) for name in ("cuda-sm90", "native"))
    for _ in range(2):
        assert step(X, np.arange(12)) == pytest.approx(reference(X, np.arange(12)), rel=1e-5)
        before = step.state.copy()
        with pytest.raises(stridec.Error, match=r"^a label is beyond the last of the 12 classes"):
            step(X, np.arange(12) + 1)
        np.testing.assert_array_equal(step.state, before)
    step.export(tmp_path)
    np.testing.assert_array_equal(stridec.load(tmp_path).state, before)


@parametrize_framework
def test_a_host_input_has_been_read_when_the_call_returns(gpu, monkeypatch, name):
    """The emulator reads host memory as late as the driver reads pinned memory."""
    x, out = X.copy(), MockFramework(name, monkeypatch).create_array(np.zeros_like(X))
    get_cached_module()(x, out=out)
    x[:] = 0
    assert_close(out.get(), compute_expected(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cuda-sm90", "precision": "int4"}, "fp32, tf32, fp16"),
        ({"target": "native", "precision": "tf32"}, "needs tensor cores"),
        ({"target": "cuda-sm90", "threads": 4}, "does not apply to a GPU"),
        ({"target": "cuda-sm99"}, "cuda-sm90"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    x = te.placeholder((4,))
    with pytest.raises(stridec.Error, match=message):
        stridec.build([x], ops.relu(x), **options)

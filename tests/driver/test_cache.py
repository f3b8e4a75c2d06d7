"""A cache hit is identical to the result of compiling."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tvm import te

import stridec
from stridec.driver import cache, pipeline
from support.small_models import save_classifier
from support.tools import run_tool

IMAGE = np.random.default_rng(0).standard_normal((1, 3, 16, 16), "f")


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """A list with one item for each run of the passes."""
    monkeypatch.setenv("STRIDEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("STRIDEC_CACHE_MB")
    monkeypatch.setattr(stridec, "_IMPORTED_AT", time.time())
    runs, run_passes = [], pipeline.run_passes
    monkeypatch.setattr(pipeline, "run_passes", lambda *args: runs.append(1) or run_passes(*args))
    return runs


@pytest.fixture
def model(tmp_path):
    return save_classifier(tmp_path / "model.onnx")


def list_entries(tmp_path):
    return sorted((tmp_path / "cache").glob("module-*"))


def build_scale(values, factor=2, name="x", **options):
    x, w = te.placeholder((len(values),), name=name), te.placeholder((len(values),), name="w")
    y = te.compute(x.shape, lambda i: x[i] * w[i] * factor)
    return stridec.build([x], y, constants={w: np.float32(values)}, **options)


@pytest.mark.parametrize("target", ["native", "cuda-sm80"])
def test_an_unchanged_model_gives_the_same_export_without_compiling(compilations, model, tmp_path, target):
    for directory in ("first", "second"):
        module = stridec.compile(model, target=target)
        module.export(tmp_path / directory, **{"build": False} if "cuda" in target else {})
    assert len(compilations) == 1
    for file in (tmp_path / "first").iterdir():
        assert file.read_bytes() == (tmp_path / "second" / file.name).read_bytes()
    assert module.source("fused") == stridec.compile(model, target=target, cache=False).source("fused")


def test_a_hit_imports_neither_tvm_nor_onnx(compilations, model):
    stridec.compile(model)
    code = f"import sys, stridec; stridec.compile({str(model)!r}); print({{'tvm', 'onnx'}} & set(sys.modules))"
    assert run_tool(sys.executable, "-c", code) == "set()\n"


def test_changed_model_options_records_or_code_cause_a_miss(compilations, model, tmp_path, monkeypatch):
    before = stridec.compile(model)(IMAGE)
    stale = stridec.compile(model)
    save_classifier(model, scale=2)
    np.testing.assert_allclose(stridec.compile(model)(IMAGE), 2 * before, rtol=1e-6)
    with pytest.raises(stridec.Error, match="has changed"):
        stale.source("te")

    (records := tmp_path / "records.jsonl").touch()
    changes = [{"threads": 7}, {"shapes": {"x": (2, 3, 16, 16)}}, {"outputs": ["bright"]}, {"records": records}]
    for options in changes:
        stridec.compile(model, **options)
    records.write_text("\n")
    stridec.compile(model, records=records)
    monkeypatch.setattr(cache, "_compute_code_digest", lambda: "another digest")
    stridec.compile(model)
    assert len(compilations) == 2 + len(changes) + 2


def test_cache_is_bypassed_if_the_code_changed_after_import(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(stridec, "_IMPORTED_AT", 0)
    assert build_scale([1, 2])([1.0, 1.0]).tolist() == [2, 4] and not list_entries(tmp_path)


def test_source_is_available_after_chdir(compilations, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    _, module = (stridec.compile(model.name) for _ in range(2))
    monkeypatch.chdir("/")
    assert len(compilations) == 1 and "sum(" in module.source("te")


def test_key_includes_external_weights(compilations, model, tmp_path):
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights", size_threshold=0)
    before = stridec.compile(model)(IMAGE)
    stridec.compile(model)
    (2 * np.fromfile(tmp_path / "weights", "f")).tofile(tmp_path / "weights")
    np.testing.assert_allclose(stridec.compile(model)(IMAGE), 2 * before, rtol=1e-6)
    assert len(compilations) == 2


def test_key_includes_expressions_constants_and_names(compilations):
    ones = np.ones(2, "f")
    assert [build_scale([1, 2])(ones).tolist() for _ in range(2)] == [[2, 4]] * 2 and len(compilations) == 1
    assert build_scale([1, 3])(ones).tolist() == [2, 6]
    assert build_scale([1, 2], factor=3)(ones).tolist() == [3, 6]
    assert build_scale([1, 2], name="other")(other=ones).tolist() == [2, 4]


def test_key_includes_the_dtype_of_integer_literals(compilations):
    def compute_doubled(dtype):
        x = te.placeholder((1,), name="x")
        selected = te.if_then_else(x[0] > 0, te.const(200, dtype), te.const(0, dtype))
        return stridec.build([x], te.compute((1,), lambda i: (selected + selected).astype("float32")))([1.0]).item()

    assert (compute_doubled("int32"), compute_doubled("uint8")) == (400, 144)


def test_cached_training_step_uses_its_own_initial_parameters(compilations):
    x, w = te.placeholder((2,), name="x"), te.placeholder((2,), name="w")
    y = te.compute((2,), lambda i: x[i] * w[i])
    steps = [
        stridec.train_step(y, inputs=[x], constants={w: np.float32([initial] * 2)}, loss="mse", optimizer="sgd")
        for initial in (1, 3)
    ]
    assert [step([1.0, 1.0], [0.0, 0.0]) for step in steps] == [1, 9] and len(compilations) == 1


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-99], lambda content: content[:300] + b"!!" + content[302:]]
)
def test_a_corrupt_entry_is_replaced(compilations, tmp_path, corrupt):
    build_scale([1, 2])
    (entry,) = list_entries(tmp_path)
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [build_scale([1, 2])([1.0, 1.0]).tolist() for _ in range(2)] == [[2, 4]] * 2 and len(compilations) == 2


def test_cache_is_bounded_private_and_deletes_only_its_own_files(compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEC_CACHE_MB", "1")
    build_scale([1] * 100_000)
    (other := tmp_path / "cache" / "module-of-mine.txt").write_bytes(bytes(2_000_000))
    for value in (2, 1, 3, 1):  # the least recently used entry is evicted
        build_scale([value] * 100_000)
    kept = [entry for entry in list_entries(tmp_path) if entry != other]
    assert len(compilations) == 3 and len(kept) == 2 and other.exists()
    assert all(path.stat().st_mode & 0o077 == 0 for path in (*kept, tmp_path / "cache"))


def test_unwritable_cache_does_not_fail_compilation(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert build_scale([1, 2])([1.0, 1.0]).tolist() == [2, 4]


def test_concurrent_access_is_safe_during_eviction(compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEC_CACHE_MB", "1")
    modules = [build_scale([value] * 100_000, cache=False) for value in range(4)]
    deleter = subprocess.Popen(["sh", "-c", 'while :; do rm -f "$0"/module-*; sleep 0.02; done', tmp_path / "cache"])

    def fetch_and_compare(index):
        module = cache.get_or_compile(lambda: [index % 4], pipeline.Options(), lambda: modules[index % 4])
        return bytes(module.program.weights) == bytes(modules[index % 4].program.weights)

    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(fetch_and_compare, range(400)))
    finally:
        deleter.kill()
        deleter.wait()

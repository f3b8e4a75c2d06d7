import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import stridec
from stridec.frontends import Camera
from stridec.targets.artifact.program import CompileSettings, Preprocessing
from support.fixture_modules import assert_fixture_results, build_fixture_module, create_fixture_inputs

FORMAT_1_FIELDS = (
    *("name", "target", "triple", "features", "inputs", "outputs", "steps", "threads", "workspace_bytes"),
    *("weights_bytes", "state", "accumulates", "weights", "libc", "foreign", "files"),
)
MODEL = '<ir_version: 8, opset_import: ["" : 17]> g (float[n,3,h,w] x) => (float[] y) { a = Abs(x) y = Neg(a) }'


def test_the_manifest_records_the_compile_settings(tmp_path):
    camera = Camera("uint8", "nhwc", mean=np.array([120, 110, 100]), std=60)
    model = onnx.parser.parse_model(MODEL)
    stridec.compile(model, shapes={"x": np.array([1, 3, 5, 6])}, inputs={"x": camera}, outputs="a").export(tmp_path)
    assert json.loads((tmp_path / "model.manifest.json").read_text())["format"] == 2
    assert stridec.load(tmp_path).manifest.settings == CompileSettings(
        {"x": (1, 3, 5, 6)}, {"x": Preprocessing("uint8", "nhwc", (120, 110, 100), (60,))}, ("a",), "fp32"
    )


@pytest.mark.parametrize("weights", ["embedded", "file"])
def test_a_format_1_export_loads_runs_and_can_be_replaced(tmp_path, weights):
    build_fixture_module().export(tmp_path, weights=weights)
    expected, path = stridec.load(tmp_path).manifest, tmp_path / "model.manifest.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({"format": 1} | {key: stored[key] for key in FORMAT_1_FIELDS}))
    module, inputs = stridec.load(tmp_path), create_fixture_inputs()
    assert module.manifest == replace(expected, settings=None, step_details=())
    assert_fixture_results(module(*inputs), *inputs)
    build_fixture_module(factor=2).export(tmp_path)
    assert_fixture_results(stridec.load(tmp_path)(*inputs), *inputs, factor=2)

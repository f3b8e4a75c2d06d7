"""What stridec 0.1.0 stored still opens, whole. `support.released_models` has the models."""

import json
import platform
from pathlib import Path

import numpy as np
import pytest

import stridec
from support.graphs import assert_close
from support.released_models import IMAGES, LABELS, TUNED_MODELS, build_training_step

FORMAT1 = Path(__file__).parent / "released" / "format1"
RESULTS = np.load(FORMAT1 / "results.npz")
requires_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored libraries are for x86-64")


def run_steps(step):
    return [step(IMAGES, LABELS) for _ in range(3)]


@requires_x86
def test_an_export_runs():
    assert_close(stridec.load(FORMAT1 / "export", "classifier")(IMAGES), RESULTS["scores"])


@requires_x86
def test_an_exported_step_trains_and_exchanges_checkpoints_with_a_new_one():
    old, new = stridec.load(FORMAT1 / "export", "step"), build_training_step()
    np.testing.assert_allclose(run_steps(old), RESULTS["first_losses"], rtol=1e-5)
    new.state = old.state
    old.state = new.state
    for step in (old, new):
        np.testing.assert_allclose(run_steps(step), RESULTS["next_losses"], rtol=1e-4)


def test_a_checkpoint_resumes():
    step = build_training_step()
    step.state = RESULTS["checkpoint"]
    np.testing.assert_allclose(run_steps(step), RESULTS["next_losses"], rtol=1e-4)


def read_winners(build):
    path = FORMAT1 / f"{build.__name__.removeprefix('build_')}.tuning.jsonl"
    return path, [record for record in map(json.loads, path.read_text().splitlines()) if record["outcome"] == "won"]


@pytest.mark.parametrize("build", TUNED_MODELS)
def test_tuning_records_select_the_kernels_that_won(build):
    path, winners = read_winners(build)
    tuned = [
        line for line in build(target="x86-avx2", threads=1, records=path).explain().splitlines() if "1.25x as" in line
    ]
    assert len(tuned) == len(winners) > 0
    for record in winners:
        fields = [f"{name}={value}" for name, value in record["choice"].items() if name != "algorithm"]
        assert any(all(field in line for field in fields) for line in tuned), record["layer"]


def test_a_record_with_an_unknown_field_selects_nothing(tmp_path):
    path, _ = read_winners(TUNED_MODELS[0])
    (renamed := tmp_path / "renamed.jsonl").write_text(path.read_text().replace('"rows":', '"row_count":'))
    assert "1.25x as" not in TUNED_MODELS[0](target="x86-avx2", threads=1, records=renamed).explain()


def test_a_record_of_a_former_fusion_algorithm_selects_the_group_s_config():
    (build,) = (build for build in TUNED_MODELS if "bottleneck" in build.__name__)
    explanation = build(target="x86-avx2", threads=1, records=read_winners(build)[0]).explain()
    assert "fused(strips=2, tile_rows=1, register_tiles=auto/auto/auto, prefetch=False): tuned" in explanation

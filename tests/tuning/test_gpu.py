"""A GPU's bundle: built by the real nvcc, and run on the emulator."""

from dataclasses import replace
from pathlib import Path

import pytest

from stridec import Error
from stridec.schedules.cost_model import CostModel
from stridec.tuning import session
from stridec.tuning.measurement import bundle
from stridec.tuning.measurement.results import read_results
from stridec.tuning.records.store import RecordStore
from support.gpu import EMULATOR_DIRECTORY, build_emulated_driver, find_real_nvcc
from support.tools import run_tool
from support.tuning import TwoCandidateAlgorithm, make_convolution, make_job


@pytest.fixture
def bundle_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_MAX_REPEATS", 2)
    monkeypatch.setattr(bundle, "_MIN_TIMEOUT", 200)
    job = make_job(*make_convolution(8, 6), target="cuda-sm90")
    job = replace(job, cost_model=CostModel(map(TwoCandidateAlgorithm, job.cost_model.algorithms.values())))
    session.export_bundle(job, RecordStore(), 600, tmp_path)
    return tmp_path


def test_bundle_builds_with_nvcc_and_reports_a_missing_gpu(bundle_directory):
    find_real_nvcc()
    output = run_tool("sh", bundle_directory / "measure.sh", "0", env={"CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(Error, match=r"could not run kernels for cuda-sm90/fp32: .*CUDA"):
        list(read_results(output))


def test_candidates_pass_their_checks_and_are_timed(bundle_directory):
    trial_directory, driver = bundle_directory / "0", build_emulated_driver().name
    parts = (
        Path(__file__).with_name("runtime_on_driver.h"),
        trial_directory / "trial.cu",
        bundle_directory / "runner.cu",
    )
    first, rest = "".join(part.read_text() for part in parts).split("#include <cuda_runtime.h>", 1)
    rest = rest.replace("#include <cuda_runtime.h>", "").replace('#include "trial.cu"', "")
    (trial_directory / "combined.cu").write_text(
        f"#include <cstdlib>\n#include <vector>\n#include <cuda_runtime.h>\n{first}{rest}"
    )
    run_tool(EMULATOR_DIRECTORY / "nvcc", "-c", "combined.cu", "-o", "combined.o", cwd=trial_directory)
    run_tool("g++", "combined.o", f"{driver}/libcuda.so.1", f"-Wl,-rpath,{driver}", "-o", "runner", cwd=trial_directory)

    (records,) = read_results(run_tool("sh", bundle_directory / "measure.sh", "0"))
    assert len(records) == 5 and all(record.microseconds > 0 for record in records)

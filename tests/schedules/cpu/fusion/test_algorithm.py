"""The search space of a fusion group, and contractions as its members."""

import random
from dataclasses import replace

import numpy as np
import pytest
from tvm import te, topi

import stridec
from stridec import ops
from stridec.lowering.algorithm_selection import AlgorithmSelector
from stridec.ops.normalization import compute_moments, standardize
from stridec.passes.cpu.fusion import producers
from stridec.schedules.analysis.regions import compute_at
from stridec.schedules.analysis.tiled_axes import find_leading_axes
from stridec.tuning import session
from stridec.tuning.records.store import RecordStore
from stridec.tuning.search.workloads import find_workloads
from support.fusion import count_epilogue_reductions, count_groups
from support.kernels import get_algorithms, register_simulated_target, relative_error, run_guarded
from support.networks import Network, normal
from support.tuning import make_job, make_record

SMALL_CACHE = register_simulated_target("x86-avx2", l1_bytes=4096, l2_bytes=16_384, l3_bytes=32_768)


@pytest.fixture
def net():
    net = Network(1, 4, 17, 51)
    net.result = net.conv(net.conv(net.conv(net.input, 24), 24, 3, groups=24), 16)
    return net


def find_group_workload(net):
    job = make_job([net.x], net.result[0], net.constants, target=SMALL_CACHE, threads=2)
    workloads = find_workloads(job, AlgorithmSelector(job.cost_model))
    return max(workloads, key=lambda workload: workload.candidates[0].cycles)


def build_with_winner(net, path, is_winner):
    workload = find_group_workload(net)
    untuned, *others = (candidate.config for candidate in workload.candidates)
    winner = random.Random(0).choice([config for config in others if is_winner(config)])
    records = [make_record(workload, untuned, 1, "untuned"), make_record(workload, winner)]
    RecordStore(path, writable=True).add(records)
    return net.build_and_check(*net.result, target=SMALL_CACHE, records=path), winner


def test_a_tuning_record_undoes_a_group(net, tmp_path):
    module, _ = build_with_winner(net, tmp_path / "records", lambda config: config.algorithm == "unfused")
    assert len(get_algorithms(module)) >= 3 and "fused" not in get_algorithms(module)


def test_a_tuning_record_undoes_epilogue_reductions(tmp_path):
    net = Network(3, 16, 23, 19)
    y, value = net.conv(net.input, 24, 3)
    net.result = compute_moments(y, (0, 2, 3))[1], value.var((0, 2, 3), keepdims=True)
    module, _ = build_with_winner(net, tmp_path / "records", lambda config: config.algorithm == "unfused")
    assert count_epilogue_reductions(module) == 2
    assert not any(call.problem.stage.epilogue_reductions for call in module.report.calls)


def test_the_tuner_verifies_the_candidates_of_a_group_that_updates_a_tensor_in_place():
    x = te.placeholder((2, 17, 13, 24))
    normalized, *_ = standardize(topi.tanh(x), (0, 1, 2), 1e-5)
    y = ops.max_pool(topi.add(normalized, 1.0), 3, stride=1, padding=1, channels_last=True)
    job, records = make_job([x], y, {}, target=SMALL_CACHE, algorithm="fused"), RecordStore()
    (group,) = (stage for stage in job.graph.stages if len(stage.members) > 1)
    assert group.members[0].output in group.members[0].inputs
    job = replace(job, graph=replace(job.graph, stages=(group,)))
    session.tune(job, records, 600)
    (workload,) = find_workloads(job, AlgorithmSelector(job.cost_model))
    outcomes = [record.outcome for record in records[workload.key]]
    assert len(outcomes) > 1 and set(outcomes) <= {"untuned", "won", "lost"}


def test_a_tuning_record_selects_the_members_register_tiles(net, tmp_path):
    module, winner = build_with_winner(net, tmp_path / "records", lambda config: str(config).count("x") >= 2)
    assert [call.decision.config for call in module.report.calls] == [winner]
    assert module.source("tir") != net.build_and_check(*net.result, target=SMALL_CACHE).source("tir")


@pytest.mark.parametrize("fields", [{"strips": 17}, {"prefetch": True}])
def test_choices_set_a_group_s_fields(net, fields):
    module = net.build_and_check(
        *net.result, target=SMALL_CACHE, choices={net.result[0]: {"algorithm": "fused"} | fields}
    )
    assert fields.items() <= vars(module.report.calls[0].decision.config).items()


@pytest.mark.parametrize("fields", [{"strips": 18}, {"tile_rows": 2}, {"register_tiles": "auto"}])
def test_an_invalid_field_is_an_error(net, fields):
    with pytest.raises(stridec.Error, match=f"{next(iter(fields))}="):
        net.build_and_check(*net.result, target=SMALL_CACHE, choices={net.result[0]: {"algorithm": "fused"} | fields})


def propose_leading_axes(monkeypatch, rank):
    monkeypatch.setattr(
        producers, "_PROPOSALS", {lambda stages, _: compute_at(stages, find_leading_axes(stages, rank)): 8}
    )


def multiply_matrices(a, b):
    k = te.reduce_axis((0, a.shape[-1]))
    return te.compute((*a.shape[:-1], b.shape[-1]), lambda *i: te.sum(a[*i[:-1], k] * b[*i[: b.ndim - 2], k, i[-1]], k))


def test_a_normalization_and_two_products_share_row_tiles(monkeypatch):
    propose_leading_axes(monkeypatch, rank=1)
    arrays = normal(37, 16), normal(16, 48), normal(48, 16)
    x, up, down = (te.placeholder(array.shape) for array in arrays)
    y = multiply_matrices(ops.relu(multiply_matrices(ops.layer_norm(x), up)), down)
    constants = {up: arrays[1], down: arrays[2]}
    module = stridec.build([x], y, constants=constants, target=SMALL_CACHE, threads=2, algorithm="fused")
    centered = np.float64(arrays[0]) - arrays[0].mean(1, keepdims=True)
    expected = np.maximum(centered / np.sqrt(centered.var(1, keepdims=True) + 1e-5) @ arrays[1], 0) @ arrays[2]
    assert relative_error(*run_guarded(module, arrays[0]), expected) < 1e-5
    assert count_groups(module, "tile") == len(module.program.steps) == 1


def test_attention_is_one_kernel_whose_scores_stay_in_tiles(monkeypatch):
    propose_leading_axes(monkeypatch, rank=2)
    arrays = normal(3, 37, 16), normal(3, 16, 40), normal(3, 40, 16)
    queries, keys, values = inputs = [te.placeholder(array.shape) for array in arrays]
    y = multiply_matrices(ops.softmax(multiply_matrices(queries, keys)), values)
    module = stridec.build(inputs, y, target=SMALL_CACHE, threads=2, algorithm="fused")
    weights = np.exp(np.float64(arrays[0]) @ arrays[1])
    assert relative_error(*run_guarded(module, *arrays), weights / weights.sum(2, keepdims=True) @ arrays[2]) < 1e-5
    assert count_groups(module, "tile") == len(module.program.steps) == 1

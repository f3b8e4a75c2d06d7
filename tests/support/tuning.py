"""Small tuning jobs, and a mock algorithm with fast, slow and faulty candidates."""

from dataclasses import dataclass, replace

import numpy as np
from tvm import te

from stridec import ops
from stridec.diagnostics.ir_dump import IrDumper
from stridec.driver.pipeline import prepare_job
from stridec.frontends.te.graph_builder import TranslatedGraph
from stridec.options import Options
from stridec.schedules.algorithm import Candidate, Lowering, NotApplicableError, ScheduleConfig
from stridec.schedules.cost_model import Cost, CostModel, expand_groups
from stridec.schedules.cpu.emit.builder import define_kernel
from stridec.schedules.cpu.loop_nest.general import General
from stridec.schedules.ir import Stage, add, cast, constant, multiply, select, within
from stridec.targets.dtype import DType
from stridec.tuning.records.lookup import compute_baseline_digest
from stridec.tuning.records.store import Record


def make_convolution(channels=16, size=8):
    """Return the inputs, the output and the constants for `build`."""
    x = te.placeholder((1, size, size, channels), name="x")
    w = te.placeholder((channels, channels, 3, 3), name="w")
    weights = np.random.default_rng(0).standard_normal((channels, channels, 3, 3), "float32")
    return [x], ops.relu(ops.conv(x, w, padding=1, channels_last=True)), {w: weights}


def make_job(inputs, outputs, constants, **options):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    named = (
        {f"{role}{i}": tensor for i, tensor in enumerate(tensors)} for role, tensors in (("x", inputs), ("y", outputs))
    )
    return prepare_job(
        TranslatedGraph.from_te(*named, constants).graph, Options(**{"threads": 1} | options), {}, IrDumper(None)
    )


def make_record(workload, choice, speedup=2.0, outcome="won", baseline=None):
    fields = choice if isinstance(choice, dict) else vars(choice)
    baseline = baseline or compute_baseline_digest(workload.candidates)
    return Record(workload.key, workload.layer, outcome, 10.0, speedup, fields, baseline)


class TwoCandidateAlgorithm:
    """Restricts `algorithm` to its cheapest and costliest candidates, with equal estimates so that none is pruned."""

    def __init__(self, algorithm):
        self.algorithm, self.name, self.lower = algorithm, algorithm.name, algorithm.lower

    def enumerate_candidates(self, problem):
        ranked = sorted(
            expand_groups(self.algorithm.enumerate_candidates(problem)), key=lambda candidate: candidate.cycles
        )
        if problem.stage.output.name.startswith("total"):  # a harness kernel
            return ranked
        return [
            replace(candidate, cost=Cost(ranked[0].cycles ** 0.01))
            for candidate in dict.fromkeys(ranked[:1] + ranked[-1:])
        ]


@dataclass(frozen=True)
class MockConfig(ScheduleConfig):
    manner: str
    number: int


class MockAlgorithm:
    """Enumerates one matmul candidate for each of `behaviors`, with ascending estimates."""

    name = "planted"

    def __init__(self, *behaviors):
        self.behaviors = behaviors

    def enumerate_candidates(self, problem):
        if problem.stage.output.shape != (32, 32):
            raise NotApplicableError("it is not the product")
        return [
            Candidate(MockConfig(self.name, behavior, i), Cost(10 + i / 10))
            for i, behavior in enumerate(self.behaviors)
        ]

    def lower(self, problem, choice):
        stage = problem.stage

        def lower_with_general(body):
            changed = replace(problem, stage=Stage(stage.axes, stage.target, body))
            return General().lower(changed, ScheduleConfig("general")).parts

        def emit_out_of_bounds_store(builder):
            out_of_bounds = stage.output[stage.output.size + (1 << 40)]
            builder.assign(out_of_bounds, constant(0, DType.FLOAT32))

        def emit_endless_loop(builder):
            accumulator = builder.allocate_accumulator(stage.inputs[0][0], 1)
            for i in builder.loop(0, 1 << 50):
                builder.assign(accumulator, add(multiply(accumulator, 0.5), cast(i, DType.FLOAT32)))
            builder.assign(stage.output[0], accumulator)

        match choice.manner:
            case "fast":
                return Lowering(lower_with_general(stage.body))
            case "slow":
                return Lowering(lower_with_general(stage.body) * 3)
            case "one wrong element":
                last = within(stage.target.address, stage.size - 1)
                return Lowering(lower_with_general(select(last, multiply(stage.body, 1.1), stage.body)))
            case "imprecise":
                return Lowering(lower_with_general(multiply(stage.body, 1.0001)))
            case "nan":
                return Lowering(lower_with_general(multiply(stage.body, np.nan)))
            case "crashes":
                return Lowering((define_kernel(stage.output, stage.inputs, problem.target, emit_out_of_bounds_store),))
            case "hangs":
                return Lowering((define_kernel(stage.output, stage.inputs, problem.target, emit_endless_loop),))
        raise AssertionError(choice.manner)


def make_mock_job(*behaviors):
    a, b, k = te.placeholder((32, 48), name="a"), te.placeholder((48, 32), name="b"), te.reduce_axis((0, 48))
    job = make_job([a, b], te.compute((32, 32), lambda i, j: te.sum(a[i, k] * b[k, j], k)), {}, algorithm="general")
    request = replace(job.request(job.graph.stages[0]), algorithm="planted")
    return replace(
        job,
        cost_model=CostModel([*job.cost_model.algorithms.values(), MockAlgorithm(*behaviors)]),
        request=lambda stage: request,
    )


def collect_outcomes(records, workload):
    """Return the set of recorded outcomes for each mock behavior."""
    by_behavior = {}
    for record in records[workload.key]:
        by_behavior.setdefault(record.choice["manner"], set()).add(record.outcome)
    return by_behavior

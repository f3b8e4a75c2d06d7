"""A convolution as a plain GEMM followed by col2im, which fills the tiles when channels are few."""

from collections.abc import Iterator

from stridec.schedules.algorithm import CandidateGroup, Lowering, NotApplicableError, Problem, ScheduleConfig
from stridec.schedules.transforms.shared_product import Columns, build_shared_product
from stridec.targets.dtype import DType

_MIN_SPEEDUP = 1.05  # the speedup required to justify an intermediate with one result for each tap


def _build_columns(problem: Problem) -> Columns:
    contraction = problem.contraction
    if contraction.reduction.dtype != DType.FLOAT32:
        raise NotApplicableError(f"reduction dtype {contraction.reduction.dtype} is not float32")
    if not contraction.b or bool(contraction.a.window_axes) == bool(contraction.b.window_axes):
        raise NotApplicableError("col2im requires two operands, exactly one of them with a window")
    columns = build_shared_product([problem.stage])
    if not columns.readers[0].reduction:
        raise NotApplicableError("the sum does not have both channel axes and tap axes")
    return columns


class Col2Im:
    name = "col2im"

    def enumerate_candidates(self, problem: Problem) -> Iterator[CandidateGroup]:
        config, columns = ScheduleConfig(self.name), _build_columns(problem)
        algorithms = {columns.product.output: "direct"}
        yield problem.cost_model.defer_estimate(
            config, problem, columns.stages, lambda stage: algorithms.get(stage.output, "general"), _MIN_SPEEDUP
        )

    def lower(self, problem: Problem, config: ScheduleConfig) -> Lowering:
        return Lowering(_build_columns(problem).stages)

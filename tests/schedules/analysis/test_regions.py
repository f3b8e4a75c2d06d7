"""The rows that each member of a fusion group computes, as inferred from its accesses."""

import pytest

from stridec.schedules.algorithm import NotApplicableError
from stridec.schedules.analysis.regions import Region, compute_at, compute_with, infer_regions
from stridec.schedules.ir import Axis, Stage, Storage, Tensor, add, define_stage, reduce_over, with_epilogue_reductions
from stridec.targets.dtype import DType

X = Tensor("x", (2, 35, 8), DType.FLOAT32)


def sum_window(source, size=1, stride=1):
    n, y, c = Axis("n", 2), Axis("y", (source.shape[1] - size) // stride + 1), Axis("c", 8)
    tap = Axis("tap", size)
    return define_stage("window", (n, y, c), reduce_over("add", [tap], source[n, y.index * stride + tap, c]))


def create_group(combine, *windows):
    stages = [sum_window(X)]
    for size, stride in windows:
        stages.append(sum_window(stages[-1].output, size, stride))
    return combine(stages, [stage.axes[:2] for stage in stages])


def test_a_producer_s_region_grows_with_each_later_window():
    group = create_group(compute_at, (3, 2), (3, 1), (1, 1))
    regions = [member.region for member in infer_regions(group).members]
    assert regions == [Region(2, 0, 7), Region(1, 0, 3), Region(), Region()]
    assert group.storage == (Storage.LINE_BUFFER, Storage.LINE_BUFFER, Storage.TILE, Storage.GLOBAL)
    assert group.inputs == [X]


def test_a_stored_result_shifts_its_consumer_past_the_window():
    loop = infer_regions(create_group(compute_with, (3, 1), (2, 1)))
    assert [member.region.start for member in loop.members] == [0, -2, -3]
    assert (loop.count_iterations(), loop.is_parallel) == (35, False)


def test_members_that_read_only_their_own_row_run_in_parallel():
    assert infer_regions(create_group(compute_with, (1, 1))).is_parallel


@pytest.mark.parametrize("combine", [compute_at, compute_with])
def test_rows_that_are_read_backwards_are_rejected(combine):
    first = sum_window(X)
    n, y, c = axes = Axis("n", 2), Axis("y", 35), Axis("c", 8)
    second = define_stage("reversed", axes, first.output[n, 34 - y.index, c])
    with pytest.raises(NotApplicableError, match="row order"):
        infer_regions(combine([first, second], [first.axes[:2], axes[:2]]))


def test_partial_sums_are_not_read_in_the_group_that_accumulates_them():
    writer, partials = sum_window(X), Tensor("partials", X.shape, DType.FLOAT32)
    total = partials[0, *writer.axes[1:]]
    writer = with_epilogue_reductions(writer, [Stage(writer.axes, total, add(total, writer.target))])
    reader = sum_window(partials)
    with pytest.raises(NotApplicableError, match="reads the partial sums"):
        infer_regions(compute_with([writer, reader], [writer.axes[:2], reader.axes[:2]]))

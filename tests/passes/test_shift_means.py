from dataclasses import replace

import numpy as np
import pytest
from tvm import te

from stridec.passes.fuse_elementwise import fuse_elementwise
from stridec.passes.shift_means import shift_means
from support.passes import apply_passes, find_reduction_stages, interpret_graph, list_ops, read_graph


def read_mean_graph(length, *, is_subtracted=True):
    x, k = te.placeholder((2, length), name="x"), te.reduce_axis((0, length))
    total = te.compute((2,), lambda i: te.sum(x[i, k], axis=k))
    mean = te.compute((2,), lambda i: total[i] / length)
    y = te.compute(x.shape, lambda i, j: x[i, j] - mean[i] if is_subtracted else x[i, j] * mean[i])
    return fuse_elementwise(read_graph([x], [y]))


@pytest.mark.parametrize(("length", "reduction_count"), [(1000, 1), (10_000, 2)])
def test_a_constant_row_has_no_deviation_and_a_long_row_samples_its_pivot(length, reduction_count):
    graph, x = read_mean_graph(length), np.full((2, length), 1234.567, "float32")
    result = apply_passes(graph, shift_means)
    assert not interpret_graph(result, [x])[0].any()
    assert len(find_reduction_stages(result)) == reduction_count
    assert all("sub" in list_ops(replace(result, stages=[stage])) for stage in find_reduction_stages(result))


def test_a_mean_that_is_not_subtracted_is_unchanged():
    graph = read_mean_graph(1000, is_subtracted=False)
    assert shift_means(graph).stages == graph.stages

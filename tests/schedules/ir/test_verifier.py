from dataclasses import replace

import numpy as np
import pytest

from stridec.schedules.ir import Axis, Stage, Tensor, Variable, add, cast, reduce_over
from stridec.schedules.ir.graph import Graph
from stridec.schedules.ir.verifier import InvalidIrError, verify_graph
from stridec.targets.dtype import DType

ROW, COLUMN, OTHER = Axis("row", 2), Axis("column", 3), Axis("other", 3)
X, Y = Tensor("x", (2, 3), DType.FLOAT32), Tensor("y", (2,), DType.FLOAT32)
UNDEFINED = Tensor("undefined", (2,), DType.FLOAT32)
ROW_SUM = reduce_over("add", [COLUMN], X[ROW, COLUMN])
VALID = Graph((X,), (Y,), {}, (Stage((ROW,), Y[ROW], ROW_SUM),))


def replace_stage(**fields):
    return replace(VALID, stages=(replace(VALID.stages[0], **fields),))


VIOLATIONS = {
    "reads 'undefined' before any stage writes it": replace_stage(body=UNDEFINED[ROW]),
    "writes 'x', which is an input": replace_stage(target=X[ROW, 0]),
    "no stage writes the output 'y'": replace(VALID, stages=()),
    "axis 'column' is unbound": replace_stage(body=X[ROW, COLUMN]),
    "variable 'total' is unbound": replace_stage(body=Variable("total", DType.FLOAT32)),
    "an axis is bound twice": replace_stage(body=reduce_over("add", [ROW], X[ROW, 0])),
    "it has 2 reductions": replace_stage(body=add(ROW_SUM, reduce_over("max", [OTHER], X[ROW, OTHER]))),
    "'x' has rank 2, and is accessed with 3 indices": replace_stage(body=X[ROW, 0, 0]),
    "stores int32 to a tensor of float32": replace_stage(body=cast(ROW_SUM, DType.INT32)),
    r"add of \(int32, float32\)": replace_stage(body=add(cast(X[ROW, 0], DType.INT32), ROW_SUM)),
    "stores to offsets 1 to 2 of a tensor of 2": replace_stage(target=Y[ROW.index + 1]),
    r"constant 'undefined' has a float64": replace(VALID, constants={UNDEFINED: np.zeros(2)}),
    r"'y' \(float32 \(2,\)\) aliases 'x'": replace(VALID, aliases={Y: X}),
    "only an output can alias an input": replace(VALID, aliases={Y: UNDEFINED}),
    "the status is not an output": replace(VALID, status=UNDEFINED),
}


@pytest.mark.parametrize("message", VIOLATIONS)
def test_each_violation_of_a_valid_graph_is_reported(message):
    verify_graph(VALID)
    with pytest.raises(InvalidIrError, match=message):
        verify_graph(VIOLATIONS[message])

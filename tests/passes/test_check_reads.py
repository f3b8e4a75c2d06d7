import pytest
from tvm import te

import stridec
from stridec.passes.check_reads import check_reads
from support.passes import read_graph


def test_only_an_unguarded_read_beyond_a_tensor_is_rejected():
    x = te.placeholder((8,), name="x")
    check_reads(read_graph([x], [te.compute((8,), lambda i: te.if_then_else(i < 7, x[i + 1], 0.0))]))
    with pytest.raises(stridec.Error, match="reads 'x' from 1 to 8 in dimension 0, whose size is 8"):
        check_reads(read_graph([x], [te.compute((8,), lambda i: x[i + 1])]))

"""Tuning records are keyed on the canonical text of a stage, so that text must not change."""

from tvm import te, tirx

from stridec.frontends.te.reader import read_stages
from stridec.schedules.ir import serialize_stage

RELEASED_TEXT = """\
x0: float32[4, 9], x1: float32[4, 9], w2: float32[3]
for i0 < 4, i1 < 9:
    x0[i0, i1] = sum((x1[i0, i1 + i2 - 1] if 1 <= i1 + i2 < 10 else 0) * w2[i2] for i2 < 3)
x0: float64[36], x1: float32[4, 9], x2: int32[4]
for i0 < 36:
    t0 = exp(x1[i0 // 9, i0 % 9]) - 0.100000001
    t1 = bits_as_int32(t0 / x1[int64(x2[3 - (i0 // 9)]), min(i0, 8)])
    x0[i0] = float64(t1) if t0 <= 2 and t1 != 7:int32 else 0.5:float64
x0: int32[], x1: int32[4]
x0[] = fold[0:int32; bit_or(total0, next0); 0](x1[i0] for i0 < 3)"""


def declare_every_node_type():
    x, w, table = te.placeholder((4, 9)), te.placeholder((3,)), te.placeholder((4,), "int32")
    k = te.reduce_axis((0, 3))
    bitwise_or = te.comm_reducer(lambda a, b: a | b, lambda dtype: te.const(0, dtype))

    def convolve(i, j):
        return te.sum(te.if_then_else(te.all(j + k >= 1, j + k < 10), x[i, j + k - 1], 0.0) * w[k], axis=k)

    def mix(i):
        shared = te.exp(x[i // 9, i % 9]) - 0.1
        bits = tirx.reinterpret("int32", shared / x[table[3 - i // 9], te.min(i, 8)])
        return tirx.Select(te.all(shared <= 2, bits != 7), bits.astype("float64"), te.const(0.5, "float64"))

    return [te.compute((4, 9), convolve), te.compute((36,), mix), te.compute((), lambda: bitwise_or(table[k], axis=k))]


def test_serialization_matches_format_1():
    stages, _ = read_stages(declare_every_node_type())
    constants = frozenset(tensor for stage in stages for tensor in stage.inputs if tensor.shape == (3,))
    assert "\n".join(serialize_stage(stage, constants) for stage in stages) == RELEASED_TEXT

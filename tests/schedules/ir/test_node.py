"""Interning: equal expressions are one object, for as long as they are referenced."""

import weakref
from concurrent.futures import ThreadPoolExecutor

from stridec.schedules.ir import Axis, Const, substitute
from stridec.targets.dtype import DType


def test_constants_are_distinguished_by_their_bits():
    assert Const(0.0, DType.FLOAT32) is not Const(-0.0, DType.FLOAT32)
    assert Const(float("nan"), DType.FLOAT32) is Const(float("nan"), DType.FLOAT32)


def test_rewritten_node_is_freed_without_garbage_collection():
    i, j = Axis("i", 4), Axis("j", 4)
    reference = weakref.ref(substitute(i.index * 3 + 1, {i: j.index}))
    assert reference() is None


def test_threads_construct_the_same_nodes():
    axis = Axis("i", 4)
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda _: [axis.index + offset for offset in range(20_000)], range(4))
    assert others == [first] * 3

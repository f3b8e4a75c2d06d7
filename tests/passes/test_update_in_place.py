from tvm import te, topi

from stridec.passes.update_in_place import update_in_place
from support.passes import apply_passes, read_graph


def count_buffers(read_elements, *, is_read_again=False):
    """Return the number of tensors that store `first` and `second`, whose elements `read_elements` computes."""
    x = te.placeholder((4, 4), name="x")
    first = te.compute((4, 4), lambda i, j: x[i, j] + 1, name="first")
    second = te.compute((4, 4), lambda i, j: read_elements(first, i, j), name="second")
    graph = read_graph([x], [topi.add(second, first) if is_read_again else second])
    return len(
        {stage.output for stage in apply_passes(graph, update_in_place).stages if stage.name in ("first", "second")}
    )


def test_the_last_reader_overwrites_its_operand():
    assert count_buffers(lambda t, i, j: t[i, j] * 2) == 1


def test_an_operand_that_is_read_at_another_index_is_kept():
    assert count_buffers(lambda t, i, j: t[i, j] + t[j, i]) == 2


def test_an_operand_with_a_later_reader_is_kept():
    assert count_buffers(lambda t, i, j: t[i, j] * 2, is_read_again=True) == 2

import numpy as np
import pytest

from stridec.targets.execution import memory


@pytest.mark.parametrize("source_shape", [(2, 1001, 1003), (1, 1001, 1), ()])
def test_parallel_copy_broadcasts_into_a_strided_destination(monkeypatch, source_shape):
    monkeypatch.setattr(memory.HOST, "count_usable_cores", lambda: 3)
    destination = np.zeros((2, 1003, 1001), "float32").transpose(0, 2, 1)
    source = np.random.default_rng(0).random(source_shape, "float32")
    memory.copy_in_parallel(destination, source)
    assert (destination == source).all()

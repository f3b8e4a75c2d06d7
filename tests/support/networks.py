"""Small networks, declared in TE together with a float64 NumPy reference."""

import numpy as np
from tvm import te

import stridec
from stridec import ops
from support import windows
from support.kernels import SIMULATED_AVX2, relative_error, run_guarded

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "f")


class Network:
    """Each layer is a pair of a TE tensor and its expected value."""

    def __init__(self, *shape):
        self.image, self.x, self.constants = normal(*shape), te.placeholder(shape, name="x"), {}
        self.input = self.x, self.image

    def conv(self, pair, outputs, size=1, groups=1, stride=1):
        weights = normal(outputs, pair[1].shape[1] // groups, size, size) / size
        w = te.placeholder(weights.shape, name="w")
        self.constants[w] = weights
        y = ops.conv(pair[0], w, padding=size // 2, groups=groups, stride=stride)
        return y, windows.conv(pair[1], weights, [stride] * 2, [(size // 2,) * 2] * 2, [1, 1], groups)

    def build_and_check(self, y, expected, target=SIMULATED_AVX2, **options):
        module = stridec.build([self.x], y, constants=self.constants, target=target, threads=2, **options)
        assert relative_error(*run_guarded(module, self.image), expected) < 1e-5
        return module

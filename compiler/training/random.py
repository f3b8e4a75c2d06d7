"""Random numbers in a step: a hash of the seed, the step count, the tensor and the element's index.

No generator state passes from one element to the next, so every target and thread count draws the same numbers.
"""

import numpy as np

from stridec.autodiff.rules import Number
from stridec.schedules.ir import Stage, Tensor, cast, define_stage
from stridec.targets.dtype import DType

COUNTER_NAME = "random/step"
_FRACTION_BITS = 24  # of a sample: float32 holds that many exactly


def _mix_bits(x: Number) -> Number:
    """A bijection on uint32 in which each bit affects all. The constants are those of Wellons's `lowbias32`."""
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = x.call("bit_xor", x.call("shift_right", shift)) * multiplier
    return x.call("bit_xor", x.call("shift_right", 16))


def draw_uniform(stage: Stage, counter: Tensor, seed: int, stream: int) -> list[Stage]:
    """Return stages that fill the tensor of `stage` with samples from [0, 1). `stream` numbers such tensors."""
    salts = np.random.SeedSequence([seed, stream]).generate_state(2).tolist()
    keys = [define_stage(f"{stage.name}/key", (), _mix_bits(Number(counter[()]) + salt).node) for salt in salts]
    first, second = (Number(key.target) for key in keys)
    bits = _mix_bits(_mix_bits(Number(cast(stage.target.address, DType.UINT32)) + first).call("bit_xor", second))
    # AVX2 converts only signed integers.
    fraction = cast(bits.call("shift_right", 32 - _FRACTION_BITS).node, DType.INT32)
    sample = Number(cast(fraction, DType.FLOAT32)) * 2**-_FRACTION_BITS
    return [*keys, Stage(stage.axes, stage.target, sample.node)]

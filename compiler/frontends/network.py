"""The result of importing a model."""

from dataclasses import dataclass

import numpy as np
from tvm import te

from stridec.ops.checks import Check


@dataclass(frozen=True)
class Network:
    """A model as tensor expressions. Inputs and outputs are in call order, under the model's names."""

    inputs: dict[str, te.Tensor]
    outputs: dict[str, te.Tensor]
    constants: dict[te.Tensor, np.ndarray]  # placeholders, named after their initializers
    notes: tuple[str, ...]  # messages about defaults that the importer applied
    checks: tuple[Check, ...] = ()

"""Optimizers, as stages. The formulas and the defaults are those of `torch.optim`."""

import math
from dataclasses import dataclass, field
from numbers import Real

from stridec.autodiff.rules import Number
from stridec.schedules.ir import Axis, Stage, Tensor, cast, constant, define_stage
from stridec.targets.dtype import DType
from stridec.targets.errors import Error


@dataclass
class Updates:
    """The stages that update the state, and a map from each state tensor to its new value."""

    rate: Tensor
    stages: list[Stage] = field(default_factory=list)
    replacements: dict[Tensor, Tensor] = field(default_factory=dict)
    _corrections: dict[tuple[float, str], Number] = field(default_factory=dict)
    _step: Number | None = None

    def store(self, name: str, axes: tuple[Axis, ...], value: Number) -> Number:
        self.stages.append(define_stage(name, axes, value.node))
        return Number(self.stages[-1].target)

    def replace(self, old: Tensor, axes: tuple[Axis, ...], value: Number) -> Number:
        new = self.store(old.name, axes, value)
        self.replacements[old] = self.stages[-1].output
        return new

    def accumulate(self, name: str, axes: tuple[Axis, ...], decay: float, value: Number) -> Number:
        """Add the update `total = total * decay + value` of a new state tensor `name`, which is initially zero."""
        old = Tensor(name, tuple(axis.extent for axis in axes), value.node.dtype)
        return self.replace(old, axes, Number(old[axes]) * decay + value)

    def load_learning_rate(self, dtype: DType) -> Number:
        return Number(cast(self.rate[()], dtype))

    def get_bias_correction(self, decay: float, dtype: DType) -> Number:
        """Return Adam's bias correction, `1 / (1 - decay ** step)`."""
        self._step = self._step or self.accumulate("step", (), 1, Number(constant(1, DType.FLOAT64)))
        if (decay, dtype) not in self._corrections:
            one = Number(constant(1, DType.FLOAT64))
            factor = one / (one - (one * decay).call("pow", self._step))
            self._corrections[decay, dtype] = self.store("correction", (), Number(cast(factor.node, dtype)))
        return self._corrections[decay, dtype]


def _check_range(limit: float = math.inf, /, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 <= float(value) < limit:
            raise Error(f"{name}={value!r} must be a number that is at least 0 and below {limit}")


@dataclass(frozen=True)
class SGD:
    learning_rate: float = 1e-3
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _check_range(learning_rate=self.learning_rate, momentum=self.momentum, weight_decay=self.weight_decay)

    def update_parameter(self, name: str, axes: tuple[Axis, ...], w: Number, g: Number, updates: Updates) -> Number:
        if self.weight_decay:
            g = g + w * self.weight_decay
        if self.momentum:
            velocity = updates.accumulate(f"{name}/velocity", axes, self.momentum, g)
            g = g + velocity * self.momentum if self.nesterov else velocity
        return w - g * updates.load_learning_rate(w.node.dtype)


@dataclass(frozen=True)
class Adam:
    """With `decoupled_weight_decay`, this is AdamW."""

    learning_rate: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False

    def __post_init__(self) -> None:
        _check_range(learning_rate=self.learning_rate, eps=self.eps, weight_decay=self.weight_decay)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise Error(f"betas={self.betas!r} must be two numbers")
        _check_range(1, **{f"betas[{index}]": beta for index, beta in enumerate(self.betas)})

    def update_parameter(self, name: str, axes: tuple[Axis, ...], w: Number, g: Number, updates: Updates) -> Number:
        dtype, (beta1, beta2) = w.node.dtype, self.betas
        rate = updates.load_learning_rate(dtype)
        if self.weight_decay and self.decoupled_weight_decay:
            w = w * (1 - rate * self.weight_decay)
        elif self.weight_decay:
            g = g + w * self.weight_decay
        mean = updates.accumulate(f"{name}/mean", axes, beta1, g * (1 - beta1))
        square = updates.accumulate(f"{name}/square", axes, beta2, g * g * (1 - beta2))
        denominator = (square * updates.get_bias_correction(beta2, dtype)).call("sqrt") + self.eps
        return w - rate * updates.get_bias_correction(beta1, dtype) * mean / denominator


Optimizer = SGD | Adam
OPTIMIZERS: dict[str, Optimizer] = {"sgd": SGD(), "adam": Adam()}

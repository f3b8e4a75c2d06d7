"""Batch norm in training mode: normalizes by the batch statistics, and updates the running statistics."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, Self

from tvm import te

from stridec.autodiff.rules import Number
from stridec.schedules.ir import Axis, Stage, Tensor, constant, define_stage, extents, reduce_over, substitute
from stridec.schedules.transforms.split_reduction import shorten_axes
from stridec.targets.errors import Error
from stridec.training.optimizers import Updates

_SAMPLE_DIVISOR = 16


@dataclass(frozen=True)
class BatchNorm:
    """The arguments of one `ops.batch_norm`."""

    x: Tensor
    mean: Tensor
    variance: Tensor
    eps: float
    momentum: float
    axis: int
    weight: Tensor | None = None
    bias: Tensor | None = None

    @classmethod
    def find_all(cls, tensors: Mapping[te.Tensor, Tensor]) -> dict[Tensor, Self]:
        """Return every batch norm among `tensors`, keyed by its output."""

        def read_argument(argument: Any) -> Any:
            return tensors[argument] if isinstance(argument, te.Tensor) else argument

        return {
            tensor: cls(**{str(name): read_argument(argument) for name, argument in x.op.attrs.items()})
            for x, tensor in tensors.items()
            if x.op.tag == "batch_norm"
        }

    def build_training_stages(self, stage: Stage, updates: Updates, fixed: set[Tensor]) -> list[Stage]:
        """Return the stages that replace `stage`. Extends `updates`, and `fixed` with tensors that need no gradient."""
        name, stages = stage.output.name, []
        channel = (stage.axes[self.axis],)
        reduction_axes = [axis for axis in stage.axes if axis not in channel]
        count, x = prod(extents(reduction_axes)), Number(self.x[stage.axes])
        if count < 2:
            raise Error(
                f"the batch norm '{name}' sees one value per channel in {self.x.shape}, which has no "
                'variance: use a larger batch, or batch_norm="frozen"'
            )

        def store(suffix: str, value: Number, axes: list[Axis] | None = None) -> Number:
            stages.append(define_stage(f"{name}/{suffix}", channel, reduce_over("add", axes or [], value.node)))
            return Number(stages[-1].target)

        def load_or_default(tensor: Tensor | None, default: float) -> Number:
            return Number(tensor[channel] if tensor else constant(default, self.x.dtype))

        # The mean of any sixteenth of x is within 4 standard deviations of the true mean, so sums around this pivot
        # have little cancellation. The result does not depend on the pivot.
        sample_axes = list(shorten_axes(reduction_axes, _SAMPLE_DIVISOR))
        tail = {old: new.index + old.extent - new.extent for old, new in zip(reduction_axes, sample_axes, strict=True)}
        sample = Number(substitute(x.node, tail))  # the end of x, which is still in the cache
        pivot = store("pivot", store("sample", sample, sample_axes) * (1 / prod(extents(sample_axes))))
        fixed.add(stages[-1].output)
        shift = store("sum", x - pivot, reduction_axes) * (1 / count)
        squares = store("squares", (x - pivot) * (x - pivot), reduction_axes)
        mean, variance = store("mean", pivot + shift), store("variance", squares * (1 / count) - shift * shift)
        std = (variance + self.eps).call("sqrt")
        scale = store("scale", load_or_default(self.weight, 1) / std)
        stages.append(Stage(stage.axes, stage.target, ((x - mean) * scale + load_or_default(self.bias, 0)).node))

        for running, current in ((self.mean, mean), (self.variance, variance * (count / (count - 1)))):
            # A layer that is applied twice updates its running statistics twice.
            previous = Number(updates.replacements.get(running, running)[channel])
            updates.replace(running, channel, previous * (1 - self.momentum) + current * self.momentum)
        return stages

"""Loss functions. Each takes a model's output and its labels, and returns the mean over the batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import te

from stridec import ops
from stridec.ops.checks import Check, check_elements
from stridec.ops.elementwise import cast, const_like, elementwise, select
from stridec.ops.reductions import mean, reduce
from stridec.ops.stages import (
    Expr,
    Index,
    declare_stage,
    get_dtype,
    get_shape,
    is_float,
    require_float_dtype,
    require_shape,
)
from stridec.targets.errors import Error


def mse(y: te.Tensor, labels: te.Tensor) -> te.Tensor:
    require_float_dtype("mse", y, labels)
    require_shape("the labels", labels, get_shape(y))
    squares = elementwise("squared_error", lambda a, b: (a - b) * (a - b), y, labels)
    return mean(squares, range(y.ndim), keepdims=False)


def cross_entropy(logits: te.Tensor, labels: te.Tensor) -> te.Tensor:
    """Classes are on axis 1. Labels are class indices, or probabilities in the shape of `logits`.

    A negative label is ignored.
    """
    dtype = require_float_dtype("cross_entropy", logits)
    shape, label_shape = get_shape(logits), _get_label_shape(logits)
    all_axes, logs = range(len(shape)), ops.log_softmax(logits, 1)
    if is_float(labels):
        require_float_dtype("cross_entropy", logits, labels)
        require_shape("labels that are probabilities", labels, shape)
        weighted = elementwise("weighted", lambda log, p: log * p * (-1 / math.prod(label_shape)), logs, labels)
        return reduce(te.sum, weighted, all_axes, keepdims=False)

    require_shape("the labels", labels, label_shape)
    labels = cast(labels, "int64")

    def negative_log_likelihood(index: Index) -> Expr:
        is_label = labels(index[0], *index[2:]).equal(index[1].astype("int64"))
        return select(is_label, logs(*index) * -1, te.const(0, dtype))

    is_counted = elementwise("counted", lambda label: (label >= 0).astype(dtype), labels)
    count = reduce(te.sum, is_counted, range(len(label_shape)), keepdims=False)
    total = reduce(te.sum, declare_stage("nll", shape, negative_log_likelihood), all_axes, keepdims=False)
    return elementwise("cross_entropy", lambda total, count: total / te.max(count, const_like(count, 1)), total, count)


def check_class_labels(logits: te.Tensor, labels: te.Tensor) -> list[Check]:
    if is_float(labels):
        return []
    class_count, wide = get_shape(logits)[1], cast(labels, "int64")
    message = f"a label is beyond the last of the {class_count} classes"
    return [check_elements(lambda label: label >= class_count, [wide], message)]


def _get_label_shape(logits: te.Tensor) -> tuple[int, ...]:
    shape = get_shape(logits)
    if len(shape) < 2:
        raise Error(f"cross_entropy needs logits of shape [batch, classes, ...], not {shape}")
    return shape[0], *shape[2:]


def declare_labels_like(y: te.Tensor) -> te.Tensor:
    return te.placeholder(get_shape(y), get_dtype(y), name="labels")


@dataclass(frozen=True)
class Loss:
    function: Callable[..., te.Tensor]
    default_labels: Callable[[te.Tensor], te.Tensor] = declare_labels_like
    declare_checks: Callable[..., list[Check]] = lambda *_: []  # takes the same arguments as `function`


LOSSES = {
    "cross_entropy": Loss(
        cross_entropy, lambda y: te.placeholder(_get_label_shape(y), "int64", name="labels"), check_class_labels
    ),
    "mse": Loss(mse),
}

"""Upgrades operators whose semantics changed in opset 7 or earlier to their opset 7 form."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te

from stridec.frontends.onnx.values import Value, get_value_shape
from stridec.ops import reshape
from stridec.ops.stages import normalize_axis
from stridec.targets.errors import Error

FIRST_MODERN_OPSET = 7
_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def upgrade_arguments(
    op_type: str, opset: int, inputs: Sequence[Any], attributes: dict[str, Any], declare: Callable[[Value], te.Tensor]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the inputs and attributes with which opset 7's operator computes what this node does."""
    inputs, attributes = list(inputs), dict(attributes)

    def align_second_input(axis: int) -> None:
        """Broadcasting starts at `axis` of the first input, whereas NumPy's aligns the last axes."""
        rank, shape = len(get_value_shape(inputs[0])), get_value_shape(inputs[1])
        if shape:
            inputs[1] = reshape(declare(inputs[1]), (*shape, *[1] * (rank - normalize_axis(axis, rank) - len(shape))))

    for name in ("consumed_inputs", "output_sequence"):  # hints that do not affect the result
        attributes.pop(name, None)
    is_broadcast, is_test = attributes.pop("broadcast", 0), attributes.pop("is_test", 0)
    if op_type in _BROADCASTING and (axis := attributes.pop("axis", None)) is not None and is_broadcast:
        align_second_input(axis)
    elif op_type == "PRelu" and len(get_value_shape(inputs[1])) == 1 and len(get_value_shape(inputs[0])) > 1:
        align_second_input(1)  # per-channel slopes
    elif op_type in ("BatchNormalization", "Dropout"):
        attributes["training_mode"] = int(not is_test)
    elif op_type == "Selu" and opset < 6:
        attributes = {"alpha": 1.6732, "gamma": 1.0507} | attributes
    elif op_type == "Concat":
        attributes.setdefault("axis", 1)
    elif op_type in ("Cast", "Tile") and opset < 6:
        raise Error(f"its opset {opset} form is not supported; upgrade the file with onnx.version_converter")
    return inputs, attributes

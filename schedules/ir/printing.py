"""Human-readable formulas for stages."""

from .index import Axis
from .serialization import Serializer
from .stage import Stage


def format_stage(stage: Stage) -> str:
    """Format `stage` with the user's axis and tensor names."""
    names: dict[Axis, str] = {}

    def name_axis(axis: Axis) -> str:
        name = axis.name
        while axis not in names and name in names.values():
            name += "'"
        return names.setdefault(axis, name)

    return Serializer(name_axis, lambda tensor: tensor.name).format_stage(stage)

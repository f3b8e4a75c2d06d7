"""One converter per ONNX operator, grouped by family. `frontends.onnx.registry` documents their signatures."""

from importlib import import_module
from pkgutil import iter_modules

from stridec.frontends.onnx.registry import OPERATORS

__all__ = ["OPERATORS"]

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

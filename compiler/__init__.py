"""Compiles convolutional networks, and single kernels, into small dependency-free C libraries."""

import time
from importlib import import_module
from typing import TYPE_CHECKING

from stridec.targets.errors import Error

if TYPE_CHECKING:
    from stridec import ops
    from stridec.api import build, compile
    from stridec.autodiff import grad
    from stridec.runtime.loading import load
    from stridec.runtime.module import Module
    from stridec.training import SGD, Adam, train_step, with_parameters

__all__ = ["SGD", "Adam", "Error", "Module", "build", "compile", "grad", "load", "ops", "train_step", "with_parameters"]

_IMPORTED_AT = time.time()  # the cache is bypassed if an installed file is newer than this

# Names are imported lazily: importing TVM takes over a second, and `load` does not need it.
_MODULES = {"build": "api", "compile": "api", "grad": "autodiff", "Module": "runtime.module"}
_MODULES["load"] = "runtime.loading"
_MODULES |= dict.fromkeys(("train_step", "with_parameters", "SGD", "Adam"), "training")
_MODULES["TorchOperator"] = "frontends.torch.operator"  # not in __all__, since it needs PyTorch
_SUBMODULES = {"ops", "onnx_backend"}


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

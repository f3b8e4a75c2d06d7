"""Imports TVM without two optional dependencies that stridec does not use, and that triple the import time."""

import sys
import threading
from importlib import import_module
from importlib.abc import MetaPathFinder

# TVM imports PyTorch, if it is installed, for a faster tensor conversion. Importing its distributed runtime fails
# without CUDA, and the failure symbolizes a C++ stack trace.
_SKIPPED_MODULES = ("torch", "tvm.runtime.disco")


class _SkippingFinder(MetaPathFinder):
    """Fails the imports of `_SKIPPED_MODULES`, only in the thread that created it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, fullname: str, *_: object) -> None:
        if fullname in _SKIPPED_MODULES and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(f"stridec skips {fullname} while it imports TVM", name=fullname)


def import_tvm() -> None:
    """The skipped modules can still be imported afterwards. PyTorch is not skipped if it is already imported."""
    if "tvm" not in sys.modules:
        sys.meta_path.insert(0, finder := _SkippingFinder())
        try:
            import_module("tvm")
        finally:
            sys.meta_path = [other for other in sys.meta_path if other is not finder]  # other threads may be iterating

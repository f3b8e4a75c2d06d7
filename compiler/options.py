"""The keywords that `build`, `compile` and `train_step` share."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from stridec.targets.errors import Error
from stridec.targets.target import PRECISIONS

MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    target: str = "native"
    threads: int | None = None
    algorithm: str = "auto"
    optimize: str = "speed"  # or "size", which keeps the weights as small as the model's own
    precision: str = "fp32"  # of the operands of a GPU's matrix products
    choices: Mapping[Any, Any] = field(default_factory=dict)
    accumulate: bool = False  # results are added to the outputs' existing values
    tune: float = 0  # seconds to search for faster kernels
    records: str | os.PathLike[str] | None = None
    cache: bool = True
    dump_ir: str | os.PathLike[str] | None = None  # a directory for the IR after each pass

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        names = [option.name for option in fields(cls)]
        for name in keywords:
            if name not in names:
                raise Error(f"unknown option {name!r}; the options are {', '.join(names)}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        threads = 1 if self.threads is None else self.threads
        if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
            raise Error(f"threads={threads!r} must be an integer from 1 to {MAX_THREADS}")
        if isinstance(self.tune, bool) or not isinstance(self.tune, Real) or not 0 <= self.tune < math.inf:
            raise Error(f"tune={self.tune!r} must be a number of seconds, 0 or more")
        for name, path_type in (("records", "file"), ("dump_ir", "directory")):
            if not isinstance(path := getattr(self, name), str | os.PathLike | None):
                raise Error(f"{name} must be the path of a {path_type}, not {type(path).__name__}")
        if not isinstance(self.cache, bool):
            raise Error(f"cache={self.cache!r} must be True or False")
        if self.precision not in PRECISIONS:
            raise Error(f"precision={self.precision!r} is not one of {', '.join(PRECISIONS)}")
        if self.optimize not in ("speed", "size"):
            raise Error(f"optimize={self.optimize!r} must be 'speed' or 'size'")
        if not isinstance(self.choices, Mapping):
            raise Error(f"choices must be a dict from tensors to choices, not {type(self.choices).__name__}")

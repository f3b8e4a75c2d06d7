"""Renders the C sources and build files of a library from their templates.

An export's public identifiers are its name and a suffix, such as `_step` or `_WEIGHTS_BYTES`. No identifier that a
template spells out may end in one of those suffixes, so none can equal a public one, whatever the name.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from stridec.targets.artifact.manifest import Manifest
from stridec.targets.artifact.program import ALIGNMENT, TensorSpec

_C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t", "bool": "uint8_t"}

_ROOT = Path(__file__).parents[1]
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_ROOT / "cpu/templates", _ROOT / "artifact/templates", _ROOT]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
# A tensor name is arbitrary text. It appears only inside comments, on one line, with asterisks escaped.
TEMPLATES.filters["in_comment"] = lambda text: json.dumps(text).replace("*", r"\u002a")
TEMPLATES.filters["c_string"] = lambda text: '"' + "".join(map(_escape_byte, text.encode(errors="replace"))) + '"'


def _escape_byte(byte: int) -> str:
    return chr(byte) if bytes([byte]).isalnum() or byte in b" '():-_" else f"\\{byte:03o}"


@dataclass(frozen=True)
class _TensorArgument:
    spec: TensorSpec
    role: str  # "input" or "output"
    parameter: str
    macro: str
    by_value: bool = False

    @property
    def type(self) -> str:
        return get_c_type(self.spec)

    @property
    def declaration(self) -> str:
        if self.by_value:
            return f"{self.type} {self.parameter}"
        return f"{'const ' * (self.role == 'input')}{self.type} *{self.parameter}"


def render(template: str, manifest: Manifest, **variables: object) -> str:
    tensors = [
        _TensorArgument(spec, role, f"{role}{i}", f"{manifest.name}_{role}{i}".upper())
        for role, specs in (("input", manifest.inputs), ("output", manifest.outputs))
        for i, spec in enumerate(specs)
    ]
    embedded = manifest.weights == "embedded"
    if manifest.state:
        rate_index = len(manifest.inputs) - 1
        tensors[rate_index] = replace(tensors[rate_index], parameter="learning_rate", by_value=True)
        tensors[rate_index + 1] = replace(tensors[rate_index + 1], parameter="loss")
    parameters = [
        *([] if embedded else ["const void *weights"]),
        *(["void *state"] if manifest.state else []),
        *(tensor.declaration for tensor in tensors),
        *("void *workspace", "stridec_pool *pool"),
    ]
    return TEMPLATES.get_template(template).render(
        manifest=manifest,
        platform=manifest.platform,
        name=manifest.name,
        NAME=manifest.name.upper(),
        tensors=tensors,
        parameters=parameters,
        entry=f"{manifest.name}_{'step' if manifest.state else 'run'}",
        state=manifest.state,
        c_type=get_c_type,
        embedded=embedded,
        freestanding=manifest.libc == "none",
        alignment=ALIGNMENT,
        **variables,
    )


def get_c_type(spec: TensorSpec) -> str:
    return _C_TYPES.get(spec.dtype, f"{spec.dtype}_t")

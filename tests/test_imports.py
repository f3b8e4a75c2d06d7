"""Imports follow the layering, and slow dependencies are imported lazily."""

import ast
import re
import sys
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

from support.fixture_modules import build_fixture_module
from support.tools import run_tool

ROOT = Path(__file__).parents[1]
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def get_package_name(file):
    directory, *subpackages = file.parent.relative_to(ROOT).parts
    return ".".join(
        [
            next(name for name, package_directory in PACKAGES["package-dir"].items() if package_directory == directory),
            *subpackages,
        ]
    )


def iterate_imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), get_package_name(file))
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("directory", "allowed"),
    [("targets", ("stridec.targets.",)), ("schedules", ("stridec.targets.", "stridec.schedules."))],
)
def test_a_layer_imports_only_those_below_it(directory, allowed):
    internal = [
        (file.name, name)
        for file in (ROOT / directory).rglob("*.py")
        for name in iterate_imports(file)
        if name.partition(".")[0] == "stridec"
    ]
    assert internal and [(file, name) for file, name in internal if not f"{name}.".startswith(allowed)] == []


SOURCE_FILES = [file for directory in PACKAGES["package-dir"].values() for file in (ROOT / directory).rglob("*.py")]
REGISTRIES = {
    ROOT / file for file in ("compiler/driver/registry.py", "compiler/runtime/loading.py", "targets/__init__.py")
}


def find_backend_names(path):
    """Return the back ends that `path`, a file's or a module's, is a part of: cpu/..., cuda_module and so on."""
    return set(re.findall(r"[./](cpu|cuda)(?=[./]|_backend|_module)", f"/{path}."))


def test_only_a_back_end_and_the_registries_import_its_modules():
    imports = [
        (file.relative_to(ROOT), name)
        for file in SOURCE_FILES
        for name in iterate_imports(file)
        if file not in REGISTRIES and name.startswith("stridec.") and find_backend_names(name)
    ]
    assert imports and [pair for pair in imports if find_backend_names(pair[0]) != find_backend_names(pair[1])] == []


def test_no_code_tests_the_class_of_a_target_a_module_or_a_back_end():
    pattern = re.compile(
        r"(isinstance\(.*|issubclass\(.*|type\(.*\) (is|==) |case )\b(Cpu|Gpu|Cuda)(Module|Backend)?\b"
    )
    assert [file.name for file in SOURCE_FILES if pattern.search(file.read_text())] == []


def test_the_cuda_loader_imports_only_numpy_and_the_standard_library():
    """Besides stridec's exception type, which an exported copy defines for itself."""
    names = set(iterate_imports(ROOT / "targets/cuda/loader.py"))
    third_party = {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}
    assert third_party == {"numpy", "stridec.targets.errors.Error"}


def test_a_wheel_includes_every_package():
    assert set(map(get_package_name, SOURCE_FILES)) == set(PACKAGES["packages"])


def get_imported_modules(code):
    listing = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    return set(run_tool(sys.executable, "-c", f"{code}\n{listing}").split("\n")[-2].split())


def test_the_package_and_its_help_import_nothing_slow():
    modules = get_imported_modules("from stridec.cli import main; main(['--help'], standalone_mode=False)")
    assert "click" in modules and not modules & {"numpy", "tvm", "onnx", "onnxruntime", "jinja2", "rich"}


def test_loading_and_calling_an_export_needs_neither_tvm_nor_onnx(tmp_path):
    build_fixture_module().export(tmp_path)
    modules = get_imported_modules(
        f"import stridec, numpy; x = numpy.ones((13, 16), 'f'); stridec.load({str(tmp_path)!r})(x, x)"
    )
    assert "numpy" in modules and not modules & {"tvm", "tvm_ffi", "onnx", "onnxruntime"}

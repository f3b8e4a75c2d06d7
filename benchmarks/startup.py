"""The time from process start to the first result, and the size of the machine code.

python benchmarks/startup.py [MODEL...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import onnxruntime
import zoo

import stridec

REPEATS = 11
SHAPE = (1, 3, 224, 224)
TARGETS = ("x86-avx2", "x86-avx512", "aarch64-neon", "armv7-neon")

_IMAGE = f"import numpy, sys, time; x = numpy.ones({SHAPE}, 'float32')"
_STRIDEC = f"{_IMAGE}; import stridec; stridec.load(sys.argv[1])(x)"
_ONNX_RUNTIME = f"""{_IMAGE}; import onnxruntime
start = time.perf_counter()
onnxruntime.InferenceSession(sys.argv[1]).run(None, {{"x": x}})
print(time.perf_counter() - start)"""


def measure_startup(model: Path, directory: Path) -> dict[str, list[float]]:
    """Return the seconds to the first result, with the files in the page cache. Every runtime uses all the cores."""
    stridec.compile(model, shapes={"x": SHAPE}).export(directory)
    commands = {
        "stridec, its C runner": [str(directory / "model_runner")],
        "stridec, from Python": [sys.executable, "-c", _STRIDEC, str(directory)],
        "ONNX Runtime, from Python": [sys.executable, "-c", _ONNX_RUNTIME, str(model)],
    }
    seconds: dict[str, list[float]] = {}
    for _ in range(REPEATS):
        for name, command in commands.items():
            start = time.perf_counter()
            stdout = subprocess.run(command, check=True, capture_output=True).stdout
            seconds.setdefault(name, []).append(time.perf_counter() - start)
        # A lower bound for a C program: no interpreter, and its library already loaded.
        seconds.setdefault("ONNX Runtime, session and first run only", []).append(float(stdout))
    return seconds


def measure_code_bytes(model: Path, target: str, directory: Path) -> int:
    """Return the size of the static library, including its symbol tables and excluding the weights."""
    module = stridec.compile(model, shapes={"x": SHAPE}, target=target)
    module.export(directory, weights="file", libc="none")
    return (directory / "libmodel.a").stat().st_size


def main(names: list[str]) -> None:
    runtime_bytes = max(file.stat().st_size for file in Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime*"))
    for name in names:
        model = zoo.get_onnx_path(name)
        with tempfile.TemporaryDirectory() as directory:
            print(f"| {name} | Start to first result |\n|---|--:|")
            for label, seconds in measure_startup(model, Path(directory)).items():
                print(f"| {label} | {1e3 * median(seconds):.0f} ms |")
            print(f"\n| {name} | Code, without weights |\n|---|--:|")
            for target in TARGETS:
                print(f"| stridec, {target} | {measure_code_bytes(model, target, Path(directory)) / 1e3:,.0f} KB |")
            print(f"| ONNX Runtime's shared library | {runtime_bytes / 1e3:,.0f} KB |\n")


if __name__ == "__main__":
    main(sys.argv[1:] or ["resnet18"])

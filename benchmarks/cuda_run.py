"""Builds a bundle from cuda_bundle.py, checks it against PyTorch, and times it against cuDNN.

Needs nvcc, NumPy, PyTorch and torchvision, and neither stridec nor a network.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

BUNDLE_DIRECTORY = Path(__file__).absolute().parent
FIRST_TAG = 0x40000000  # the bits of 2.0
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3}  # of the relative L2 error against float64
REPLAYS, REPEATS = 20, 15


def create_network(name, get_values):
    """Return the model in inference mode, with batch norm folded. `get_values(shapes)` returns the flat parameters."""
    import torch
    import torchvision
    from torch.fx.experimental.optimization import fuse

    model = fuse(torchvision.models.get_model(name).eval()).requires_grad_(False)
    flat = get_values([list(parameter.shape) for parameter in model.parameters()])
    for parameter, part in zip(
        model.parameters(), torch.from_numpy(flat).split([p.numel() for p in model.parameters()]), strict=True
    ):
        parameter.copy_(part.view_as(parameter))
    return model


def generate_parameters(shapes):
    """Scale the values so that activations neither vanish nor overflow fp16."""
    rng = np.random.default_rng(0)
    scales = [(1.5 / np.prod(shape[1:])) ** 0.5 if len(shape) > 1 else 0.1 for shape in shapes]
    parts = [
        rng.standard_normal(np.prod(shape), "f") * np.float32(scale)
        for shape, scale in zip(shapes, scales, strict=True)
    ]
    return np.concatenate(parts)


def restore_weights(case):
    """Replace each tag in the packed weights with its parameter. The bundle stores tags, which compress well."""
    deltas = np.frombuffer(zlib.decompress((BUNDLE_DIRECTORY / case["name"] / "tags.z").read_bytes()), "uint32")
    words, values = np.cumsum(deltas, dtype="uint32"), generate_parameters(case["parameters"]).view("uint32")
    is_tag = words - np.uint32(FIRST_TAG) < len(values)
    words[is_tag] = values[words[is_tag] - FIRST_TAG]
    return words


def load_model(case):
    spec = importlib.util.spec_from_file_location("loader", BUNDLE_DIRECTORY / case["name"] / "model_loader.py")
    spec.loader.exec_module(loader := importlib.util.module_from_spec(spec))
    return loader.load(weights=restore_weights(case) if "network" in case else None)


def generate_inputs(model):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(spec["shape"], "f") for spec in model.manifest["inputs"]]


@cache
def get_torch_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def compute_reference(case, inputs):
    """Compute the expected outputs in float64."""
    import torch

    tensors = [torch.from_numpy(array).to(get_torch_device(), torch.float64) for array in inputs]
    if "network" in case:
        return [create_network(case["network"], generate_parameters).to(tensors[0])(*tensors).cpu().numpy()]
    x, w, dy = tensors[0].permute(0, 3, 1, 2).requires_grad_(), tensors[1].requires_grad_(), tensors[2]
    y = torch.nn.functional.conv2d(x, w, **case["convolution"]).permute(0, 2, 3, 1)
    dx, dw = torch.autograd.grad(y, [x, w], dy)
    return [array.detach().cpu().numpy() for array in (y, dx.permute(0, 2, 3, 1), dw)]


def compute_error(results, expected):
    pairs = zip(results if isinstance(results, tuple) else [results], expected, strict=True)
    return float(np.max([np.linalg.norm(actual - exact) / np.linalg.norm(exact) for actual, exact in pairs]))


def time_graph(function):
    """Return the median time of a call, captured in a CUDA graph and timed by device events."""
    import torch

    with torch.cuda.stream(side_stream := torch.cuda.Stream()):
        side_stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):  # cuDNN tries its algorithms now
            function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    times = []
    for _ in range(REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / REPLAYS)
    return float(np.median(times))


def compare_with_cudnn(case, model, image, expected):
    """Time stridec and cuDNN with the same code. Also return the errors of the zero-copy calls."""
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = case["precision"] == "tf32"
    tensor_options = {"dtype": torch.float16 if case["precision"] == "fp16" else torch.float32}
    tensor_options["memory_format"] = torch.channels_last
    x = torch.from_numpy(image).cuda()
    baseline, baseline_x, y = (
        create_network(case["network"], generate_parameters).cuda().to(**tensor_options),
        x.to(**tensor_options),
        model(x),
    )
    errors = [compute_error(y.cpu().numpy(), expected)]
    if importlib.util.find_spec("cupy"):
        import cupy

        errors.append(compute_error(model(cupy.asarray(image)).get(), expected))
    with torch.no_grad():
        own_time, cudnn_time = (time_graph(lambda: model(x, out=y)), time_graph(lambda: baseline(baseline_x)))
    return {"seconds": own_time, "cudnn_seconds": cudnn_time}, [*errors, compute_error(y.cpu().numpy(), expected)]


def measure_case(case, options):
    model = load_model(case)
    inputs = generate_inputs(model)
    expected = compute_reference(case, inputs)
    errors, result = [compute_error(model(*inputs), expected)], {"name": case["name"]}
    if "network" in case and not options.check:
        times, gpu_errors = compare_with_cudnn(case, model, *inputs, expected)
        labels = model.manifest["steps"]
        steps = np.median(model.time(inputs, REPEATS, [(n, n + 1) for n in range(len(labels))]), axis=0)
        result, errors = (
            result | times | {"steps": list(zip(labels, steps.tolist(), strict=True))},
            errors + gpu_errors,
        )
    error = float(np.max(errors))
    return result | {"error": error, "passed": error <= TOLERANCES[case["precision"]]}


def build_case(case):
    if not (BUNDLE_DIRECTORY / case["name"] / "libmodel.so").exists():
        subprocess.run([sys.executable, BUNDLE_DIRECTORY / case["name"] / "model_loader.py", "--build"], check=True)


def run_sanitizer(cases):
    """Return whether compute-sanitizer reports no errors. Batches over 1 are skipped, since they take too long."""
    names = [case["name"] for case in cases if case.get("batch", 1) == 1]
    command = ["compute-sanitizer", "--error-exitcode=1", "--tool"]
    runs = [[*command, tool, sys.executable, __file__, "--once", *names] for tool in ("memcheck", "racecheck")]
    return not any([subprocess.run(run).returncode for run in runs])  # noqa: C419 - both must run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the cases whose names have these prefixes")
    parser.add_argument("--check", action="store_true", help="do not time")
    parser.add_argument("--sanitize", action="store_true", help="instead, run memcheck and racecheck")
    parser.add_argument("--once", action="store_true", help="only run each case, as a profiler needs")
    parser.add_argument("--json", type=Path, help="write the results here, with each kernel's time")
    options = parser.parse_args()
    cases = json.loads((BUNDLE_DIRECTORY / "cases.json").read_text())
    cases = [case for case in cases if case["name"].startswith(tuple(options.names or [""]))]
    if not cases:
        parser.error("no case has such a name")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(build_case, cases))
    if options.sanitize:
        return not run_sanitizer(cases)
    if options.once:
        for model in map(load_model, cases):
            model(*generate_inputs(model))
        return 0

    results = []
    print(f"{'case':34}{'error':>9}{'':7}{'stridec':>11}{'cuDNN':>11}{'speed-up':>10}")
    for case in cases:
        results.append(result := measure_case(case, options))
        line = f"{result['name']:34}{result['error']:9.1e} {'ok' if result['passed'] else 'WRONG':6}"
        if "seconds" in result:
            own_time, cudnn_time = result["seconds"], result["cudnn_seconds"]
            line += f"{own_time * 1e6:8.0f} us{cudnn_time * 1e6:8.0f} us{cudnn_time / own_time:9.2f}x"
        print(line, flush=True)
        if options.json:
            options.json.write_text(json.dumps(results))
    return not all(result["passed"] for result in results)


if __name__ == "__main__":
    sys.exit(int(main()))

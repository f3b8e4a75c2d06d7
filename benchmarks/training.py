"""A complete training step compared with PyTorch's, channels-last: time, and the memory that a step needs.

python benchmarks/training.py [resnet18 ...] [--batch 8] [--size 224] [--threads 1] [--profile]
"""

import copy
import io
import time

import click
import harness
import numpy as np
import onnx
import torch
import zoo

import stridec

LEARNING_RATE, MOMENTUM = 0.001, 0.9


def export_to_onnx(model: torch.nn.Module, x: torch.Tensor) -> onnx.ModelProto:
    """Export without constant folding, which would merge each batch norm into its convolution."""
    file = io.BytesIO()
    torch.onnx.export(model.eval(), (x,), file, dynamo=False, do_constant_folding=False, input_names=["x"])
    return onnx.load_model_from_string(file.getvalue())


def prepare_pytorch_step(model: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor) -> harness.Benchmark:
    model, x = model.train().to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)

    def run_step() -> float:
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run_step


def measure_bytes(step: harness.Benchmark, model: torch.nn.Module) -> int:
    """Return the size of the parameters and their momenta, plus the peak allocation during `step`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()
    return int(peak) + 2 * sum(parameter.nbytes for parameter in model.parameters())


def print_profile(step: stridec.Module, arrays: tuple[np.ndarray, ...]) -> None:
    seconds = np.median(step.time(*arrays, repeat=3, steps=True).steps, axis=0)
    for index, (label, duration) in enumerate(zip(step.manifest.steps, seconds, strict=True)):
        print(f"{index:5} {duration * 1e3:8.3f} ms  {label}")


@click.command()
@click.argument("names", nargs=-1)
@click.option("--batch", default=8)
@click.option("--size", default=224)
@click.option("--threads", default=1)
@click.option("--turns", "repeats", default=5)
@click.option("--profile", is_flag=True, help="Also time each kernel.")
def main(names: tuple[str, ...], batch: int, size: int, threads: int, repeats: int, profile: bool) -> None:
    torch.set_num_threads(threads)
    print(harness.describe_machine(), end="\n\n")
    harness.print_header(
        "Model", "stridec ms", "PyTorch ms", "Ratio", "stridec MB", "PyTorch MB", "Errors against float64", "Compile s"
    )
    for name in names or ("resnet18", "mobilenetv2_100"):
        model, x, labels = (
            zoo.create_torch_model(name),
            torch.randn(batch, 3, size, size),
            torch.randint(1000, (batch,)),
        )
        reference = copy.deepcopy(model).double()
        proto, start = export_to_onnx(model, x), time.perf_counter()
        optimizer = stridec.SGD(LEARNING_RATE, MOMENTUM)
        module = stridec.train_step(proto, loss="cross_entropy", optimizer=optimizer, threads=threads)
        arrays, before = ((x.numpy(), labels.numpy()), {key: value.copy() for key, value in module.parameters.items()})
        baseline, compile_time = prepare_pytorch_step(model, x, labels), time.perf_counter() - start

        harness.check_error(f"{name}'s loss", module(*arrays), prepare_pytorch_step(reference, x.double(), labels)())
        baseline()
        *updates, expected = (
            np.concatenate([(np.asarray(after[key]) - before[key]).ravel() for key, _ in reference.named_parameters()])
            for after in (module.parameters, model.state_dict(), reference.state_dict())
        )
        # A ReLU whose input rounds to the other side of 0 changes the gradient by far more than the rounding.
        errors = [
            harness.check_error(f"stridec's update of {name}", updates[0], expected, tolerance=2e-2),
            np.linalg.norm(updates[1] - expected) / np.linalg.norm(expected),  # PyTorch's, for scale
        ]

        seconds = harness.time_interleaved(
            {"stridec": lambda step=module, arrays=arrays: step(*arrays), "PyTorch": baseline}, repeats
        )
        manifest = module.manifest
        sizes = (
            manifest.state.bytes + manifest.workspace_bytes + manifest.weights_bytes,
            measure_bytes(baseline, model),
        )
        cells = [f"{duration * 1e3:.0f}" for duration in seconds.values()]
        cells += [f"{seconds['PyTorch'] / seconds['stridec']:.2f}x", *(f"{size / 1e6:.0f}" for size in sizes)]
        harness.print_row([name, *cells, ", ".join(f"{error:.0e}" for error in errors), f"{compile_time:.0f}"])
        if profile:
            print_profile(module, arrays)


if __name__ == "__main__":
    main()

"""The filter size at which FFT convolution becomes faster than the other algorithms."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import harness
import numpy as np
from tvm import te

import stridec
from stridec import ops


@dataclass(frozen=True)
class Family:
    size: tuple[int, ...]
    channels: int
    filters: int
    groups: int
    kernels: tuple[int, ...]

    def __str__(self) -> str:
        suffix = " depthwise" * (self.groups > 1)
        return f"{'x'.join(map(str, self.size))}, {self.channels}→{self.filters}{suffix}"


FAMILIES = {
    "depthwise": Family((56, 56), 128, 128, 128, (7, 9, 13, 31)),
    "small-depthwise": Family((14, 14), 512, 512, 512, (7, 9, 13, 27)),
    "dense": Family((56, 56), 32, 32, 1, (7, 9, 15, 31)),
    "image": Family((512, 512), 1, 1, 1, (7, 9, 13, 31)),
    "audio": Family((480_000,), 1, 1, 1, (33, 65, 257, 4097)),
    "filter-bank": Family((16_000,), 1, 64, 1, (33, 65, 251)),
    "dense-audio": Family((8000,), 32, 32, 1, (33, 129)),
    "depthwise-audio": Family((4000,), 256, 256, 256, (33, 65, 257)),
}


def get_conv_call(module: stridec.Module) -> Any:
    """Return the convolution's call, not that of an adjacent copy."""
    return next(call for call in module.report.calls if call.decision.config.algorithm == "fft")


def compare_layer(
    family: Family, kernel: int, repeats: int, channels_first: bool, constant_weights: bool, **options: Any
) -> None:
    rng, size = np.random.default_rng(0), family.size
    image = rng.standard_normal((1, family.channels, *size) if channels_first else (1, *size, family.channels), "f")
    weights = rng.standard_normal((family.filters, family.channels // family.groups, *[kernel] * len(size)), "f")
    x, w = te.placeholder(image.shape, name="x"), te.placeholder(weights.shape, name="w")
    y = ops.conv(x, w, padding=kernel // 2, groups=family.groups, channels_last=not channels_first)
    inputs, constants = ({x: image}, {w: weights}) if constant_weights else ({x: image, w: weights}, {})

    def build(algorithm: str) -> stridec.Module:
        return stridec.build(list(inputs), y, constants=constants, algorithm=algorithm, **options)

    modules = {"fft": build("fft")}
    call = get_conv_call(modules["fft"])
    ranking = [*dict.fromkeys(each.config.algorithm for each in call.problem.cost_model.list_candidates(call.problem))]
    modules |= {name: build(name) for name in [name for name in ranking if name != "fft"][:2]}
    calls = {name: partial(module, *inputs.values(), out=module(*inputs.values())) for name, module in modules.items()}
    error = harness.check_error(f"{family}, {kernel} taps", calls["fft"](), list(calls.values())[1](), 1e-5)
    times = harness.time_interleaved(calls, repeats, seconds=0.05)
    fft_time = times.pop("fft")
    baseline = min(times, key=times.__getitem__)
    cells = [call.decision.config.lengths, f"{fft_time * 1e3:.2f}", f"{times[baseline] * 1e3:.2f} ({baseline})"]
    harness.print_row([family, kernel, *cells, f"{times[baseline] / fft_time:.2f}x", ranking[0], f"{error:.0e}"])


@click.command()
@click.argument("families", nargs=-1, type=click.Choice(list(FAMILIES)))
@click.option("--threads", default=1)
@click.option("--turns", "repeats", default=5)
@click.option("--channels-first", is_flag=True)
@click.option("--run-time-weights", is_flag=True)
def main(families: tuple[str, ...], threads: int, repeats: int, channels_first: bool, run_time_weights: bool) -> None:
    print(harness.describe_machine(), end="\n\n")
    harness.print_header("Layer", "Taps", "Tile", "FFT ms", "Best other ms", "Gain", "`auto` picks", "Difference")
    for family in (FAMILIES[name] for name in families or FAMILIES):
        for kernel in family.kernels:
            compare_layer(family, kernel, repeats, channels_first, not run_time_weights, threads=threads)


if __name__ == "__main__":
    main()

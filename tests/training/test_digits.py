"""The digits example, run from its C program."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from support.tools import run_tool

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "digits"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE_DIRECTORY / "prepare.py"))


@pytest.fixture(scope="module")
def printed_values(example, tmp_path_factory):
    """The last number on each line of the C program's output."""
    output_directory = tmp_path_factory.mktemp("digits")
    example["main"](output_directory)
    libraries = "libdigits.a", "libclassify.a", "-lm", "-pthread"
    run_tool(
        "gcc", "-Wall", "-Werror", "-I.", EXAMPLE_DIRECTORY / "train.c", *libraries, "-o", "train", cwd=output_directory
    )
    return [float(line.split()[-1]) for line in run_tool("./train", "digits.bin", cwd=output_directory).splitlines()]


def test_accuracy_on_held_out_images(printed_values):
    assert printed_values[-1] >= 0.97


def test_first_losses_match_pytorch(example, printed_values):
    torch = pytest.importorskip("torch")
    F, settings = torch.nn.functional, example["OPTIMIZER"]
    p = {name: torch.tensor(value) for name, value in example["initial_parameters"]().items()}
    trained = [value.requires_grad_() for name, value in p.items() if name not in ("mean", "variance")]
    optimizer = torch.optim.SGD(trained, settings.learning_rate, settings.momentum, weight_decay=settings.weight_decay)
    losses = []
    for x, labels in zip(*(torch.tensor(a).split(example["BATCH"])[:20] for a in example["digits"]()), strict=True):
        x = F.conv2d(x, p["conv1"], padding=1)
        x = F.batch_norm(x, p["mean"], p["variance"], p["scale"], p["shift"], training=True).relu()
        x = F.max_pool2d(F.conv2d(x, p["conv2"], p["bias2"], padding=1).relu(), 2)
        loss = F.cross_entropy(F.linear(x.flatten(1), p["dense"], p["bias3"]), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(printed_values[:20], losses, atol=1e-3, rtol=0)

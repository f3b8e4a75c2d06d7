"""Compile time and peak memory for one ResNet-50, and for ten in a chain."""

import os
import sys
import tempfile
import time
from pathlib import Path

import onnx
import onnx.compose
import zoo
from onnx.helper import make_node


def chain_copies(model: onnx.ModelProto, copies: int) -> onnx.ModelProto:
    """Each copy reads the image plus the mean of the scores before it."""
    graph = onnx.helper.make_graph(
        [make_node("ReduceMean", ["x"], ["-1/mean"], keepdims=0)], "chain", model.graph.input, []
    )
    for index in range(copies):
        copy = onnx.compose.add_prefix_graph(model.graph, f"{index}/")
        graph.initializer.extend(copy.initializer)
        graph.node.append(make_node("Add", ["x", f"{index - 1}/mean"], [f"{index}/x"]))
        graph.node.extend([*copy.node, make_node("ReduceMean", [f"{index}/y"], [f"{index}/mean"], keepdims=0)])
    graph.output.extend(copy.output)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import)


def main() -> None:
    print("| Nodes | Weights, MB | Compile, s | Processor time, s | Peak memory, MB |\n|--:|--:|--:|--:|--:|")
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            model, path = chain_copies(onnx.load(zoo.get_onnx_path("resnet50")), copies), Path(directory) / "chain.onnx"
            onnx.save(model, path)
            command = [sys.executable, "-m", "stridec", "compile", str(path), "-o", f"{directory}/out", "--no-cache"]
            discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
            start = time.perf_counter()
            _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ, file_actions=discard_stdout), 0)
            if status:
                sys.exit(f"compiling {copies} copies failed with wait status {status}")
            sizes = f"{len(model.graph.node)} | {path.stat().st_size / 1e6:.0f}"
            seconds = f"{time.perf_counter() - start:.1f} | {usage.ru_utime + usage.ru_stime:.1f}"
            print(f"| {sizes} | {seconds} | {usage.ru_maxrss / 1e3:.0f} |")


if __name__ == "__main__":
    main()

"""The layout of a checkpoint of stridec 0.1.0, which has no descriptor.

It holds the model's tensors in the order of their first use, then the optimizer's. It has no scalar unless
`trainable` named it, and those come first, in reverse. It has no parameter that was only read by value.
"""

import math
from collections import defaultdict
from collections.abc import Collection

import onnx

from stridec.frontends.onnx.graph import get_read_names, get_subgraphs
from stridec.training.onnx_parameters import find_float_initializers

# The indices of the inputs that did not read a constant as a tensor.
_OTHER_READS = {"CastLike": (0, 1), "Clip": (1, 2), "Pad": (2,), "Shape": (0,), "Size": (0,)}


def rank_unversioned_initializers(graph: onnx.GraphProto, trainable: Collection[str]) -> dict[str, int]:
    """Return the initializers that such a checkpoint can hold, each with a sort key. Equal keys keep their order."""
    readers, known = defaultdict(list), {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        for index, name in enumerate(get_read_names(node) if get_subgraphs(node) else node.input):
            readers[name].append((node, index))
        if known.issuperset(get_read_names(node)):
            known.update(node.output)

    def is_read_as_tensor(name: str, size: int) -> bool:
        return any(
            index not in ((1,) if node.op_type == "Pow" and size == 1 else _OTHER_READS.get(node.op_type, ()))
            and (node.output[0] not in known or any(is_read_as_tensor(output, size) for output in node.output))
            for node, index in readers[name]
        )

    return {
        name: 0 if tensor.dims else -1 - index
        for index, (name, tensor) in enumerate(find_float_initializers(graph).items())
        if (tensor.dims or name in trainable) and is_read_as_tensor(name, math.prod(tensor.dims))
    }

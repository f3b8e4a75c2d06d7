"""Seeded random ONNX graphs. Every operator is continuous, so that rounding cannot change a result by a jump."""

import math
import random

import numpy as np
import onnx
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from support.graphs import IR_VERSION

OPSET = 22  # the first in which ONNX infers ceil-mode sizes correctly
MAX_ELEMENTS = 40_000
GENERATORS = []


class NotApplicableError(Exception):
    """The generator does not apply to this tensor."""


def register_generator(weight):
    def register(function):
        GENERATORS.extend([function] * weight)
        return function

    return register


def require(condition):
    if not condition:
        raise NotApplicableError


class GraphBuilder(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.array_rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.shapes, self.results = [], {}, {}, []

    def randn(self, *shape, scale=1.0):
        return np.asarray(self.array_rng.standard_normal(shape) * scale, np.float32)

    def choose_many(self, count, *choices):
        return [self.choice(choices) for _ in range(count)]

    def add(self, operator, *operands, **attributes):
        """Append a node and return its output name. `operands` are names or values. ONNX infers the shape."""
        names = [self._declare_operand(operand) for operand in operands]
        node = make_node(operator, names, [f"{operator}{len(self.nodes)}"], **attributes)
        constants = {name: self.weights[name] for name in names if name in self.weights}
        types = {
            name: onnx.helper.make_tensor_type_proto(
                constants[name].data_type if name in constants else 1, self.shapes[name]
            )
            for name in names
            if name
        }
        try:
            (output_type,) = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(operator, OPSET), node, types, constants
            ).values()
        except onnx.shape_inference.InferenceError:
            raise NotApplicableError from None
        shape = tuple(d.dim_value for d in output_type.tensor_type.shape.dim)
        require(shape and min(shape) > 0 and math.prod(shape) <= MAX_ELEMENTS)
        self.nodes.append(node)
        self.shapes[node.output[0]] = shape
        return node.output[0]

    def _declare_operand(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"w{len(self.weights)}"
        self.weights[name] = onnx.numpy_helper.from_array(np.asarray(operand), name)
        self.shapes[name] = np.shape(operand)
        return name

    def choose_window(self, shape, dilations):
        """Return window attributes valid for `shape`, such that no window is entirely inside the padding."""
        require(3 <= len(shape) <= 5)
        rank = len(shape) - 2
        kernel, dilation = self.choose_many(rank, 1, 2, 3, 3, 5), self.choose_many(rank, *dilations)
        require(all((k - 1) * d < size for k, d, size in zip(kernel, dilation, shape[2:], strict=True)))
        pads = [self.randrange(k) for k in kernel * 2]
        return {
            "kernel_shape": kernel,
            "strides": self.choose_many(rank, 1, 1, 2, 3),
            "dilations": dilation,
            "pads": pads,
        }

    def choose_divisor(self, number):
        return self.choice([d for d in range(1, number + 1) if number % d == 0])


@register_generator(8)
def add_conv(b, x, shape):
    window = b.choose_window(shape, (1, 1, 2))
    groups = b.choice([1, 1, shape[1], b.choose_divisor(shape[1])])
    filters, depth = b.choice([1, 2, 7, 16, 19, 40] if groups == 1 else [1, 1, 2, 3]), shape[1] // groups
    operator = b.choice(["Conv", "Conv", "Conv", "ConvTranspose"])
    leading = (filters * groups, depth) if operator == "Conv" else (shape[1], filters)
    w = b.randn(*leading, *window["kernel_shape"], scale=(depth * math.prod(window["kernel_shape"])) ** -0.5)
    return b.add(operator, x, w, *[b.randn(filters * groups)] * b.randrange(2), group=groups, **window)


@register_generator(3)
def add_pool(b, x, shape):
    if b.randrange(2):
        return b.add("MaxPool", x, ceil_mode=b.randrange(2), **b.choose_window(shape, (1, 1, 2)))
    return b.add(
        "AveragePool", x, ceil_mode=b.randrange(2), count_include_pad=b.randrange(2), **b.choose_window(shape, (1,))
    )


@register_generator(4)
def add_activation(b, x, shape):
    names = "Relu Relu Sigmoid Tanh HardSwish HardSigmoid LeakyRelu Elu Gelu Softplus Mish Abs Neg Erf Clip PRelu"
    operator = b.choice(names.split())
    operands = {"Clip": [np.float32(-0.5), np.float32(1)], "PRelu": [b.randn(*shape[1:2], *[1] * (len(shape) - 2))]}
    return b.add(operator, x, *operands.get(operator, []))


@register_generator(4)
def add_binary(b, x, shape):
    constant = b.randn(*[b.choice([1, extent]) for extent in shape[b.randrange(len(shape) + 1) :]])
    other = b.choice([constant, b.choice(b.results), b.choice([y for y in b.results if b.shapes[y] == shape])])
    return b.add(b.choice(["Add", "Add", "Mul", "Sub", "Max", "Min"]), *b.sample([x, other], 2))


@register_generator(1)
def add_squeeze_excite(b, x, shape):
    require(len(shape) > 2)
    return b.add("Mul", x, b.add("Sigmoid", b.add(b.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)))


@register_generator(2)
def add_normalization(b, x, shape):
    require(len(shape) > 2)
    channels = [b.randn(shape[1]) for _ in range(3)]
    options = [
        ("BatchNormalization", [*channels, 0.5 + np.abs(b.randn(shape[1]))], {}),
        ("InstanceNormalization", channels[:2], {"epsilon": 0.1}),
        ("LayerNormalization", [b.randn(shape[-1]), b.randn(shape[-1])], {"epsilon": 0.1}),
        ("Softmax", [], {"axis": b.randrange(len(shape))}),
    ]
    operator, operands, attributes = b.choice(options)
    return b.add(operator, x, *operands, **attributes)


@register_generator(1)
def add_reduction(b, x, shape):
    axes = b.sample(range(len(shape)), b.randint(1, min(2, len(shape))))
    return b.add(b.choice(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"]), x, axes, keepdims=b.randrange(2))


@register_generator(2)
def add_matmul(b, x, shape):
    rank = len(shape)
    if rank > 1 and b.randrange(3) == 0:
        return b.add("MatMul", b.add("Tanh", x), b.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]))
    return b.add("MatMul", x, b.randn(shape[-1], b.choice([1, 5, 16, 33]), scale=shape[-1] ** -0.5))


@register_generator(3)
def add_concat(b, x, shape):
    axis = b.choice([1 % len(shape), b.randrange(len(shape))])
    rest = (len(shape), shape[:axis], shape[axis + 1 :])
    compatible = [y for y in b.results if (len(s := b.shapes[y]), s[:axis], s[axis + 1 :]) == rest]
    return b.add("Concat", x, *b.choices(compatible, k=b.randint(1, 3)), axis=axis)


@register_generator(2)
def add_gather_or_slice(b, x, shape):
    axis = b.randrange(len(shape))
    if b.randrange(3) == 0:
        return b.add("Gather", x, b.choices(range(-shape[axis], shape[axis]), k=b.randint(1, 6)), axis=axis)
    ends = [[b.randint(-shape[axis] - 1, shape[axis] + 1)] for _ in range(2)]
    return b.add("Slice", x, *ends, [axis], b.choose_many(1, 1, 1, 2, -1, -2))


@register_generator(2)
def add_reshape(b, x, shape):
    axis = b.randrange(len(shape))
    factor = b.choose_divisor(shape[axis])
    split = (*shape[:axis], factor, -1, *shape[axis + 1 :])
    return b.add("Reshape", x, b.choice([split[:6], (*shape[:axis], -1, *shape[axis + 2 :]), shape[::-1]]))


@register_generator(2)
def add_transpose(b, x, shape):
    require(len(shape) < 6)
    if len(shape) == 4 and b.randrange(2):
        groups = b.add("Reshape", x, [shape[0], b.choose_divisor(shape[1]), -1, *shape[2:]])
        return b.add("Reshape", b.add("Transpose", groups, perm=[0, 2, 1, 3, 4]), shape)
    return b.add("Transpose", x, perm=b.sample(range(len(shape)), len(shape)))


@register_generator(1)
def add_pixel_shuffle(b, x, shape):
    require(len(shape) == 4)
    if shape[1] % 4 == 0:
        return b.add("DepthToSpace", x, blocksize=2, mode=b.choice(["DCR", "CRD"]))
    require(shape[2] % 2 == shape[3] % 2 == 0)
    return b.add("SpaceToDepth", x, blocksize=2)


@register_generator(2)
def add_pad_or_tile(b, x, shape):
    if b.randrange(4) == 0:
        return b.add("Tile", x, b.choose_many(len(shape), 1, 1, 2))
    pads = [b.choice([0, b.randrange(min(3, extent))]) for extent in shape * 2]
    return b.add("Pad", x, pads, b.choice(["", np.float32(0.5)]), mode=b.choice(["constant", "reflect", "edge"]))


@register_generator(2)
def add_resize(b, x, shape):
    require(len(shape) == 4 and min(shape[2:]) > 1)
    sizes = [*shape[:2], *(b.choice([2 * extent, b.randint(2, 24)]) for extent in shape[2:])]
    mode = b.choice(["nearest", "linear", "cubic"])
    transformation = b.choice(["half_pixel", "asymmetric", "align_corners"]) if mode != "nearest" else "asymmetric"
    return b.add(
        "Resize", x, "", "", sizes, mode=mode, coordinate_transformation_mode=transformation, nearest_mode="floor"
    )


def make_random_graph(seed, step_count=10):
    """Return a model and its input. Every result without a consumer is an output."""
    b = GraphBuilder(seed)
    rank = b.choice([1, 2, 2, 2, 2, 3])
    image = b.randn(b.choice([1, 1, 2]), b.choice([1, 3, 4, 16, 20]), *(b.randint(3, 28 // rank) for _ in range(rank)))
    b.shapes["x"], b.results = image.shape, ["x"]
    while len(b.results) <= step_count:
        x, node_count = b.choice(b.results[-1:] * 3 + b.results[-4:]), len(b.nodes)
        try:
            b.results.append(b.choice(GENERATORS)(b, x, b.shapes[x]))
        except NotApplicableError:
            del b.nodes[node_count:]
    consumed = {name for node in b.nodes for name in node.input}
    outputs = [onnx.ValueInfoProto(name=name) for name in b.results if name not in consumed]
    weights = [weight for name, weight in b.weights.items() if name in consumed]
    graph = make_graph(b.nodes, f"seed{seed}", [make_tensor_value_info("x", 1, image.shape)], outputs, weights)
    return make_model(graph, opset_imports=[make_opsetid("", OPSET)], ir_version=IR_VERSION), image

"""Neural-network operators as tensor expressions. Arguments follow `torch.nn.functional`."""

from stridec.ops.activations import (
    clip,
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log_softmax,
    mish,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from stridec.ops.convolution import conv, im2col
from stridec.ops.linear import dense, matmul
from stridec.ops.movement import concat, flatten, pad, reshape, split, transpose
from stridec.ops.normalization import batch_norm, group_norm, layer_norm
from stridec.ops.pooling import avg_pool, global_avg_pool, global_max_pool, max_pool
from stridec.ops.training import dropout, stop_gradient
from stridec.ops.transposed import col2im, conv_transpose

__all__ = [
    "avg_pool",
    "batch_norm",
    "clip",
    "col2im",
    "concat",
    "conv",
    "conv_transpose",
    "dense",
    "dropout",
    "elu",
    "flatten",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "hard_sigmoid",
    "hard_swish",
    "im2col",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "matmul",
    "max_pool",
    "mish",
    "pad",
    "prelu",
    "relu",
    "relu6",
    "reshape",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "split",
    "stop_gradient",
    "tanh",
    "transpose",
]

"""Seeded random `nn.Module`s, made of the blocks in which training can differ from PyTorch's."""

import random

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS, SIDE, VOCABULARY = 4, 5, 7


class Block(nn.Module):
    """Maps NCHW to the same shape with `function(self, x)`. A plain tensor among `members` is a buffer."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            self.register_buffer(name, member) if type(member) is torch.Tensor else setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def make_conv(**settings):
    return nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, **settings)


def make_scalar(value):
    return nn.Parameter(torch.tensor(value))


def make_tied_layers():
    first, second = nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def run_teacher(block, x):
    with torch.no_grad():
        gate = block.teacher(x).sigmoid()
    return block.student(x) * gate


def subtract_running_mean(block, x):
    with torch.no_grad():
        block.average.mul_(0.75).add_(0.25 * x.mean((0, 2, 3)))
        block.last.copy_(x[0, 0])
    return x - block.average[:, None, None]


def add_embedding(block, x):
    return x + block.table(block.tokens)


def pool_with_exponent(block, x):
    return x + F.adaptive_avg_pool2d(x.clamp(min=0.1).pow(block.exponent), 1).pow(1 / block.exponent)


BLOCKS = {
    "conv": lambda: nn.Sequential(make_conv(), nn.SiLU()),
    "frozen": lambda: make_conv().requires_grad_(False),
    "batch_norm": lambda: nn.Sequential(make_conv(bias=False), nn.BatchNorm2d(CHANNELS, momentum=0.3)),
    "batch_norm_without_statistics": lambda: nn.BatchNorm2d(CHANNELS, track_running_stats=False),
    "frozen_batch_norm": lambda: nn.Sequential(nn.BatchNorm2d(CHANNELS).eval(), make_conv(), nn.BatchNorm2d(CHANNELS)),
    "instance_norm": lambda: nn.InstanceNorm2d(CHANNELS, affine=True),
    "group_norm": lambda: nn.GroupNorm(2, CHANNELS),
    "layer_norms": lambda: nn.Sequential(nn.LayerNorm(SIDE), nn.Linear(SIDE, SIDE), nn.LayerNorm(SIDE)),
    "prelu": nn.PReLU,
    "tied": make_tied_layers,
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(make_conv()),
    "scalar": lambda: Block(lambda m, x: x + m.alpha * m.conv(x), alpha=make_scalar(0.0), conv=make_conv()),
    "exponent": lambda: Block(pool_with_exponent, exponent=nn.Parameter(torch.full((1,), 3.0))),
    "bound": lambda: Block(lambda m, x: torch.clamp(x, max=m.bound), bound=make_scalar(0.5)),
    "clone": lambda: Block(
        lambda m, x: F.linear(F.linear(x, m.w), m.w.clone()), w=nn.Parameter(torch.randn(SIDE, SIDE) / 2)
    ),
    "buffer": lambda: Block(lambda m, x: x - m.mean, mean=torch.randn(CHANNELS, 1, 1)),
    "updated_buffer": lambda: Block(subtract_running_mean, average=torch.zeros(CHANNELS), last=torch.zeros(SIDE, SIDE)),
    "detach": lambda: Block(lambda m, x: x * m.conv(x).detach().tanh(), conv=make_conv()),
    "straight_through": lambda: Block(lambda m, x: x + (x.tanh() - x).detach()),
    "no_grad": lambda: Block(run_teacher, teacher=make_conv(), student=make_conv()),
    "padding_idx": lambda: Block(
        add_embedding, table=nn.Embedding(VOCABULARY, SIDE, padding_idx=2), tokens=torch.tensor([2, 0, 2, 6, 0])
    ),
    "zero_norm": lambda: Block(lambda m, x: x + F.normalize(x * m.mask, dim=1), mask=(torch.arange(SIDE) > 0).float()),
    "zero_cubic_norm": lambda: Block(
        lambda m, x: x + (x * m.mask).norm(3, 1, True), mask=(torch.arange(SIDE) > 0).float()
    ),
    "unused": lambda: Block(lambda m, x: x.tanh(), conv=make_conv()),
}


def make_module(names, seed):
    """Return the blocks `names` in sequence, after a convolution that receives a gradient through all of them."""
    torch.manual_seed(seed)
    return nn.Sequential(make_conv(), *(BLOCKS[name]() for name in names))


def draw_block_names(seed, block_count=4):
    """Consecutive seeds cover every block before any is repeated."""
    epoch, start = divmod(seed * block_count, len(BLOCKS))
    return random.Random(epoch).sample(sorted(BLOCKS), len(BLOCKS))[start : start + block_count]

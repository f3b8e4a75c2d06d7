"""Convolution and pooling by their definitions, in float64. Arrays are channels-first."""

import numpy as np


def extract_windows(x, kernel, stride, padding, dilation, fill=0.0):
    """Return [batch, channels, *outputs, *kernel]. `padding` has a (before, after) pair for each spatial axis."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *padding], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    all_windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, x.ndim))
    return all_windows[:, :, *(slice(None, None, step) for step in (*stride, *dilation))]


def conv(x, w, stride, padding, dilation, groups=1):
    patches = extract_windows(x, w.shape[2:], stride, padding, dilation)
    batch, outputs = len(x), patches.shape[2 : x.ndim]
    patches = patches.reshape(batch, groups, w.shape[1], np.prod(outputs), -1)
    filters = w.astype(np.float64).reshape(groups, len(w) // groups, w.shape[1], -1)
    return np.einsum("ngcok,gfck->ngfo", patches, filters).reshape(batch, len(w), *outputs)


def conv_transpose(x, w, stride, padding, output_padding, dilation, groups=1):
    """Add the filters, scaled by each input pixel, to the output."""
    sizes, kernel = np.array(x.shape[2:]), np.array(w.shape[2:])
    output = np.zeros(
        (len(x), w.shape[1] * groups, *((sizes - 1) * stride + (kernel - 1) * dilation + 1 + output_padding))
    )
    pixels = x.astype(np.float64).reshape(len(x), groups, -1, *sizes)
    for tap in np.ndindex(*kernel):
        products = np.einsum("ngc...,gcf->ngf...", pixels, w[..., *tap].reshape(groups, -1, w.shape[1]))
        slices = (
            slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, n, s in zip(tap, dilation, sizes, stride, strict=True)
        )
        output[:, :, *slices] += products.reshape(len(x), -1, *sizes)
    return output[:, :, *(slice(before, -after or None) for before, after in padding)]

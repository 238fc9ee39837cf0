"""Convolution and pooling as plain loops, straight from their definitions."""

import functools
import itertools
import math

import numpy as np


def each(value, rank):
    return tuple(value) if isinstance(value, tuple) else (value,) * rank


def pads_for(padding, sizes, kernel, stride, dilation):
    """The `(before, after)` of each axis."""
    if padding != "same":
        return [each(pair, 2) for pair in each(0 if padding == "valid" else padding, len(sizes))]
    totals = (
        max((math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n, 0)
        for n, k, s, d in zip(sizes, kernel, stride, dilation, strict=True)
    )
    return [(total // 2, total - total // 2) for total in totals]


def any_format(function):
    """Lets a function of images with channels last take `data_format`."""

    @functools.wraps(function)
    def formatted(x, *args, data_format="NHWC", **kwargs):
        if data_format.endswith("C"):
            return function(x, *args, **kwargs)
        return np.moveaxis(function(np.moveaxis(x, 1, -1), *args, **kwargs), -1, 1)

    return formatted


def _links(positions, pixels, kernel, stride, dilation, pads):
    """Each position and tap that falls on a pixel, with that pixel."""
    for position, tap in itertools.product(np.ndindex(*positions), np.ndindex(*kernel)):
        pixel = np.multiply(position, stride) + np.multiply(tap, dilation) - np.array(pads)[:, 0]
        if np.all((pixel >= 0) & (pixel < pixels)):
            yield position, tap, tuple(pixel)


def _dense(w, groups):
    """Grouped weights, as a block-diagonal matrix for each tap."""
    inputs, outputs = w.shape[-2], w.shape[-1] // groups
    dense = np.zeros((*w.shape[:-2], inputs * groups, w.shape[-1]))
    for n in range(groups):
        block = slice(n * outputs, (n + 1) * outputs)
        dense[..., n * inputs : (n + 1) * inputs, block] = w[..., block]
    return dense


@any_format
def conv(x, w, b=0, *, stride=1, padding="valid", dilation=1, groups=1):
    pixels, kernel, w = x.shape[1:-1], w.shape[:-2], _dense(w, groups)
    stride, dilation = each(stride, len(kernel)), each(dilation, len(kernel))
    pads = pads_for(padding, pixels, kernel, stride, dilation)
    extent = np.subtract(kernel, 1) * dilation + 1
    positions = (np.sum(pads, 1) + pixels - extent) // stride + 1
    y = np.zeros((len(x), *positions, w.shape[-1]))
    for position, tap, pixel in _links(positions, pixels, kernel, stride, dilation, pads):
        y[:, *position] += x[:, *pixel] @ w[tap]
    return y + b


@any_format
def conv_transpose(x, w, b=0, *, stride=1, padding="valid", dilation=1, groups=1, output_padding=0):
    positions, kernel, w = x.shape[1:-1], w.shape[:-2], _dense(w, groups)
    stride, dilation = each(stride, len(kernel)), each(dilation, len(kernel))
    pixels = np.multiply(positions, stride)
    pads = pads_for(padding, pixels, kernel, stride, dilation)
    if padding != "same":
        pixels += np.subtract(kernel, 1) * dilation + 1 - stride - np.sum(pads, 1) + output_padding
    y = np.zeros((len(x), *pixels, w.shape[-2]))
    for position, tap, pixel in _links(positions, pixels, kernel, stride, dilation, pads):
        y[:, *pixel] += x[:, *position] @ w[tap].T
    return y + b


def depthwise(x, w, b=0, **settings):
    return conv(x, w.reshape(*w.shape[:2], 1, -1), b, groups=w.shape[2], **settings)


def separable(x, first, second, b=0, data_format="NHWC", **settings):
    between = depthwise(x, first, data_format=data_format, **settings)
    return conv(between, second, b, data_format=data_format)


def sliding_windows(
    sizes,
    kernel=2,
    stride=None,
    padding="valid",
    dilation=1,
    ceil_mode=False,
    count_include_pad=False,
):
    """For each axis, each window's pixels and the number that a mean counts."""
    kernel, stride, dilation = (each(v, len(sizes)) for v in (kernel, stride or kernel, dilation))
    pads = pads_for(padding, sizes, kernel, stride, dilation)
    for size, k, s, d, (before, after) in zip(sizes, kernel, stride, dilation, pads, strict=True):
        windows, overhang = [], s - 1 if ceil_mode else 0
        for start in range(-before, size, s):
            taps = range(start, start + k * d, d)
            if taps[-1] < size + after + overhang:
                inside = [tap for tap in taps if 0 <= tap < size]
                padded = [tap for tap in taps if tap < size + after]
                windows.append((inside, len(padded if count_include_pad else inside)))
        yield windows


def adaptive_windows(sizes, output_size):
    """As `sliding_windows`."""
    for size, wanted in zip(sizes, each(output_size, len(sizes)), strict=True):
        count = wanted or size
        spans = (range(n * size // count, math.ceil((n + 1) * size / count)) for n in range(count))
        yield [(list(span), len(span)) for span in spans]


def every_window(windows, sizes):
    """The output's sizes, and in row order each window's flat pixels and its count."""
    axes, places = list(windows), np.arange(math.prod(sizes)).reshape(sizes)
    spans = (zip(*window, strict=True) for window in itertools.product(*axes))
    found = [(places[np.ix_(*pixels)].ravel(), math.prod(counts)) for pixels, counts in spans]
    return tuple(map(len, axes)), found


def pool(kind, windows):
    """The pool of this kind, `"max"`, `"min"` or `"avg"`, over such windows."""

    @any_format
    def pooled(x, *args, **settings):
        sizes, flat = x.shape[1:-1], x.reshape(len(x), -1, x.shape[-1])
        shape, found = every_window(windows(sizes, *args, **settings), sizes)
        results = [
            flat[:, pixels].sum(1) / count
            if kind == "avg"
            else getattr(np, kind)(flat[:, pixels], 1)
            for pixels, count in found
        ]
        return np.stack(results, 1).reshape(len(x), *shape, -1)

    return pooled

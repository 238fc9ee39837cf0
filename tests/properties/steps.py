"""The steps of which random graphs are made.

A step looks at its operands' symbolic shapes and returns a function of an array namespace and the
operands. That function builds the graph with `sd`, and gives the expected values with NumPy.
"""

import numpy as np

import sdgraph as sd

STEPS = {}


class Unsuitable(Exception):  # noqa: N818
    """The step does not apply to these operands."""


def need(condition):
    if not condition:
        raise Unsuitable


def step(weight=1, only=None):
    """Register a step. `only` is "exact" or "smooth" for one that suits one kind of graph."""

    def register(function):
        function.weight, function.only = weight, only
        STEPS[function.__name__] = function
        return function

    return register


def broadcasts(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))


def any_axis(random, x):
    need(x.ndim)
    return random.randrange(x.ndim)


def some_axes(random, x):
    if random.random() < 0.4:  # trailing axes are rows, which fuse the most
        return tuple(range(any_axis(random, x), x.ndim))
    return tuple(axis for axis in range(x.ndim) if random.random() < 0.5)


def cast(xp, x, dtype):
    return xp.astype(xp.asarray(x), dtype)


@step(7)
def binary(random, x, partner):
    name = random.choice(["add", "add", "subtract", "multiply", "maximum", "minimum"])
    y = partner(lambda y: broadcasts(x, y))
    return (lambda xp, x, y: getattr(xp, name)(x, y)), y


@step(3)
def with_scalar(random, x, partner):
    scale, shift = random.choice([(1, 0), (0, 2), (2, 1), (3, 0), (1, 5)])
    return (lambda xp, x: shift - x * scale,)


@step()
def with_size(random, x, partner):
    axis = any_axis(random, x)
    return (lambda xp, x: x + cast(xp, xp.sum(xp.ones_like(x), axis=axis, keepdims=True), x.dtype),)


@step(2, "exact")
def select(random, x, partner):
    y = partner(lambda y: broadcasts(x, y))
    return (lambda xp, x, y: xp.where(x > y, x + 1, y)), y


@step(2, "exact")
def convert(random, x, partner):
    dtype = random.choice(["float32", "float16", "int32", "int64", "uint8", "bool"])
    return (lambda xp, x: cast(xp, cast(xp, x, "int32"), dtype),)


@step(3, "smooth")
def curve(random, x, partner):
    name = random.choice(["tanh", "sin", "cos"])
    return (lambda xp, x: getattr(xp, name)(x),)


@step(1, "smooth")
def ratio(random, x, partner):
    y = partner(lambda y: broadcasts(x, y))
    return (lambda xp, x, y: x / (y * y + 1)), y


@step(2, "smooth")
def normalise(random, x, partner):
    axis = random.choice([-1, any_axis(random, x)])

    def softmax(xp, x):
        powers = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
        return powers / xp.sum(powers, axis=axis, keepdims=True)

    def standardise(xp, x):
        centred = x - xp.mean(x, axis=axis, keepdims=True)
        return centred / xp.sqrt(xp.mean(centred * centred, axis=axis, keepdims=True) + 1)

    return (random.choice([softmax, standardise]),)


@step(4)
def reduce(random, x, partner):
    name, axes = random.choice(["sum", "sum", "max", "min"]), some_axes(random, x)
    keep = random.random() < 0.6
    return (lambda xp, x: getattr(xp, name)(x, axis=axes, keepdims=keep),)


@step(2)
def centre(random, x, partner):
    name, axes = random.choice(["sum", "max"]), some_axes(random, x)
    return (lambda xp, x: x - getattr(xp, name)(x, axis=axes, keepdims=True),)


@step(1, "exact")
def position(random, x, partner):
    axis = any_axis(random, x)
    return (lambda xp, x: xp.argmax(x, axis=axis),)


@step()
def along_axis(random, x, partner):
    name, axis = random.choice(["cumsum", "cumsum", "sort"]), any_axis(random, x)
    return (lambda xp, x: getattr(xp, name)(x, axis=axis),)


@step(3)
def matmul(random, x, partner):
    need(x.ndim >= 2)

    def batches_fit(y):
        pairs = zip(x.shape[-3::-1], y.shape[-3::-1], strict=False)
        return y.ndim >= 2 and all(a == b or 1 in (a, b) for a, b in pairs)

    y = partner(lambda y: batches_fit(y) and x.shape[-1] in y.shape[-2:])
    turned = y.shape[-2] != x.shape[-1] or (y.shape[-1] == x.shape[-1] and random.random() < 0.5)
    return (lambda xp, x, y: x @ (y.mT if turned else y)), y


@step(4)
def permute(random, x, partner):
    need(x.ndim >= 2)
    axes = random.sample(range(x.ndim), x.ndim)
    axes = axes[::-1] if axes == sorted(axes) else axes
    return (lambda xp, x: xp.permute_dims(x, axes),)


@step(4)
def reshape(random, x, partner):
    axis = any_axis(random, x)
    size = x.shape[axis]
    factors = [n for n in (2, 3, 4) if size % n == 0 and size != n]
    factor = random.choice(factors or [1])

    def merged(s):
        return (*s[:axis], s[axis] * s[axis + 1], *s[axis + 2 :]) if s[axis + 1 :] else s

    def split(s):
        return (*s[:axis], s[axis] // factor, factor, *s[axis + 1 :])

    change = random.choice([merged, split, lambda s: s[::-1], lambda s: (*s[1:], s[0])])
    return (lambda xp, x: xp.reshape(x, change(x.shape)),)


@step(2)
def broadcast(random, x, partner):
    axis, count = random.randint(0, x.ndim), random.choice([1, 2, 3, 4])
    return (
        lambda xp, x: xp.broadcast_to(
            xp.expand_dims(x, axis=axis), (*x.shape[:axis], count, *x.shape[axis:])
        ),
    )


@step(3)
def part(random, x, partner):
    axis = any_axis(random, x)
    key = random.choice([np.s_[::-1], np.s_[1:], np.s_[::2], np.s_[:-1], np.s_[-2::-3], 0, -1])
    return (lambda xp, x: x[(slice(None),) * axis + (key,)],)


@step(2)
def join(random, x, partner):
    axis = any_axis(random, x)

    def others(y):
        return y.ndim, y.shape[:axis], y.shape[axis + 1 :]

    y = partner(lambda y: others(y) == others(x))
    return (lambda xp, x, y: xp.concat([x, y], axis=axis)), y


@step(2)
def shift(random, x, partner):
    axis, count = any_axis(random, x), random.randint(1, 4)
    widths = [(count, random.randint(0, 2)) if n == axis else (0, 0) for n in range(x.ndim)]
    mode = random.choice(["constant", "constant", "edge", "wrap"])
    if random.random() < 0.3:
        return (lambda xp, x: xp.roll(x, count, axis=axis),)
    return (lambda xp, x: xp.pad(x, widths, mode=mode),)


@step()
def lookup(random, x, partner):
    axis, indices = any_axis(random, x), np.int32(random.choices([0, -1], k=random.randint(1, 4)))
    return (lambda xp, x: xp.take(x, indices, axis=axis),)


@step()
def loop(random, x, partner):
    need(x.ndim)

    def running(xp, x):
        if xp is sd:
            return sd.scan(lambda carry, row: (row - carry, carry), x[0], x)[1]
        carries = [x[0]]
        for row in x[:-1]:
            carries.append(row - carries[-1])
        return np.stack(carries)

    return (running,)


@step()
def branch(random, x, partner):
    flag = random.choice([-1, 1]) * 10**6

    def either(xp, x):
        if xp is sd:
            return sd.cond(sd.max(sd.astype(x, "float32")) < flag, lambda x: x + x, lambda x: -x, x)
        return x + x if flag > 0 else -x

    return (either,)

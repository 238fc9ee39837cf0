"""Records for creation, views, joins, splits and padding."""

import numpy as np

import sdgraph as sd
from tests.ops.record import Case, Record, bools, floats, ints


def like_numpy(name, *cases, **options):
    return Record(getattr(sd, name), getattr(np, name), list(cases), **options)


def sized(name, call, *cases, oracle=None):
    """A function that takes sizes, which `call` reads from the shape of its array."""
    ours, theirs = getattr(sd, name), oracle or getattr(np, name)
    return Record(
        ours,
        lambda x, **options: call(theirs, x, **options),
        list(cases),
        build=lambda x, **options: call(ours, x, graph=x.graph, **options),
    )


def of_shape(function, x, **options):
    return function(x.shape, **options)


MATRIX = Case(floats(3, 5))
LIKE = [MATRIX, Case(ints(0), dtype="bool")]

RECORDS = [
    sized("zeros", of_shape, MATRIX),
    sized("ones", of_shape, Case(floats(2), dtype="int64")),
    sized("empty", of_shape, MATRIX, oracle=np.zeros),
    sized("full", of_shape, Case(floats(2, 3), fill_value=floats(3))),
    sized("arange", lambda f, x, **o: f(x.shape[1], -x.shape[0], -3, **o), MATRIX),
    sized("linspace", lambda f, x, **o: f(x[0], 2.0, x.shape[0], **o), MATRIX),
    sized("eye", lambda f, x, **o: f(*x.shape, **o), Case(floats(3, 5), k=-1)),
    sized("asarray", lambda f, x, **o: f([[x[0], 2], [x[1], x.shape[0]]], **o), Case(floats(3))),
    like_numpy("zeros_like", *LIKE),
    like_numpy("ones_like", *LIKE),
    Record(sd.empty_like, np.zeros_like, [MATRIX]),
    like_numpy(
        "full_like", Case(ints(3, dtype="int64"), 2**40), Case(floats(), np.nan).values_only()
    ),
    like_numpy("tril", Case(floats(2, 3, 5), k=1)),
    like_numpy("triu", Case(bools(4, 3), k=-1)),
    like_numpy("meshgrid", Case(floats(3), floats(2), floats(1))),
    like_numpy("reshape", Case(floats(2, 3, 4), (-1,)), Case(floats(), (1, 1))),
    like_numpy("ravel", MATRIX),
    like_numpy("permute_dims", Case(floats(2, 3, 4), (2, 0, -2))),
    like_numpy("transpose", Case(ints(2, 3, 4, dtype="uint8", low=0))),
    like_numpy("matrix_transpose", Case(floats(2, 3, 5, dtype="float16")).values_only()),
    like_numpy("swapaxes", Case(ints(2, 3, 4, dtype="int64"), 0, -1)),
    like_numpy("moveaxis", Case(floats(2, 3, 4), (0, 1), (-1, 0))),
    like_numpy("expand_dims", Case(floats(3, 5), (0, -2))),
    like_numpy("squeeze", Case(floats(1, 3, 1), -1)),
    like_numpy("broadcast_to", Case(floats(3, 1), (2, 3, 4))),
    like_numpy("broadcast_arrays", Case(floats(3, 1), ints(5))),
    like_numpy(
        "concat",
        Case([floats(2, 3), floats(2, 0), ints(2, 4)], axis=-1),
        Case((bools(2, 3), bools()), axis=None),
    ),
    like_numpy("stack", Case([floats(2, 3), floats(2, 3)], axis=-2)),
    like_numpy("hstack", Case([ints(), ints(3)])),
    like_numpy("vstack", Case([ints(2, 3), ints(3)])),
    Record(
        sd.unstack,
        lambda x, axis: list(np.moveaxis(x, axis, 0)),
        [Case(floats(3, 2), axis=-1)],
        symbolic=False,
    ),
    like_numpy("split", Case(floats(2, 6), 2, axis=-1), Case(ints(5), [-2, 9])),
    like_numpy("array_split", Case(ints(7), 3)),
    like_numpy("flip", Case(floats(3, 5), axis=-1), Case(ints(0, 2))),
    like_numpy("roll", Case(floats(3, 5), (1, -7), axis=(0, -1)), Case(ints(2, 3), 2)),
    Record(
        sd.roll,
        lambda x, shift, *axis: np.roll(x, np.array(shift, int), *axis),
        [
            Case(floats(3, 5), [ints(dtype="int64"), 2], (1, 0)),
            Case(floats(2, 3), np.array(200, "uint8")),
            Case(ints(0), ints()),
        ],
    ),
    like_numpy("repeat", Case(floats(2, 3), 2, axis=0), Case(floats(3), [2, 0, 3])),
    like_numpy("tile", Case(floats(3, 2), (2, 1, 3))),
    like_numpy(
        "diag", Case(floats(3), -2), Case(bools(2), 1), Case(ints(0)), Case(floats(3, 4), 1)
    ),
    like_numpy("diagonal", Case(floats(4, 2, 3), -2, 0, -1)),
    like_numpy("diff", Case(floats(3, 5), n=2, prepend=1.0, append=floats(3, 2)), Case(bools(5))),
    like_numpy(
        "pad",
        Case(floats(3, 5), ((1, 0), (2, 3)), constant_values=floats()),
        Case(floats(3, 2), ((7, 5), (0, 1)), "reflect"),
        Case(floats(3), (4, 1), "wrap"),
        Case(ints(2, 1), 2, "edge"),
        Case(ints(3), (4, 5), "symmetric"),
    ),
]

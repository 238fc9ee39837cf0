"""Whole families of functions, tried on every kind of shape and every dtype, against NumPy."""

import numpy as np
import pytest

import sdgraph as sd
from tests.ops.record import Built, Case, Record, all_records, assert_close, floats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32"]
FAMILIES = all_records()


def widened(x):
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def check(call, *arrays, device="numpy", symbolic=(False, True)):
    """`call(sd, ...)` agrees with `call(np, ...)` on float64, on static and on symbolic sizes."""
    case = Case(*arrays)
    expected = case.call(lambda *x: call(np, *x), widened)
    for vary in symbolic:
        built = Built(Record(lambda *x: call(sd, *x), None, []), case, vary)
        results = sd.run(built.outputs, built.feeds, device=device)
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted)


def along_an_axis(xp, x, axis, empty):
    reductions = [xp.sum, xp.prod, xp.mean, xp.var, xp.std, xp.any, xp.all, xp.count_nonzero]
    reductions += [] if empty else [xp.max, xp.min, xp.argmax, xp.argmin]
    return [
        *(reduce(x, axis=axis) for reduce in reductions),
        *(each(x, axis=axis) for each in (xp.cumsum, xp.cumprod, xp.sort, xp.flip)),
        xp.argsort(x, axis=axis, stable=True),
        xp.diff(x, axis=axis),
        xp.roll(x, -4, axis),
        xp.repeat(x, 2, axis),
        xp.tile(x, 2),
        xp.pad(x, 1),
        xp.concat([x, x], axis=axis),
        *xp.array_split(x, 2, axis),
    ]


@pytest.mark.parametrize("shape", [(1,), (0,), (0, 3), (3, 0), (1, 1), (3, 1, 5)])
def test_every_kind_of_shape(shape):
    def call(xp, x):
        return [y for axis in {0, -1} for y in along_an_axis(xp, x, axis, empty=not shape[axis])]

    check(call, floats(*shape))


def test_scalars():
    def call(xp, x):
        unary = [xp.sum, xp.prod, xp.var, xp.any, xp.argmax, xp.cumsum, xp.flip, xp.ravel, xp.sin]
        others = [xp.roll(x, 1), xp.repeat(x, 3), xp.tile(x, (2, 1)), xp.take(x, 0), x[None, ...]]
        return [*(each(x) for each in unary), *others, xp.dot(x, x), xp.tensordot(x, x, 0)]

    check(call, floats())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(rng, dtype):
    data = rng.integers(0, 4, (3, 5)).astype(dtype)
    check(lambda xp, x: along_an_axis(xp, x, 1, empty=False), data, symbolic=[False])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_in_wgsl(rng, dtype):
    def call(xp, x):
        moved = [xp.sort(x), xp.roll(x, 2, 1), xp.pad(x, 1)[:3, :5], xp.triu(x)]
        totals = [xp.prod(x, 1, dtype=dtype), xp.max(x, 1), xp.cumprod(x, 1, dtype)[:, -2]]
        return xp.stack(moved), xp.stack(totals)

    check(call, rng.integers(1, 9, (3, 5)).astype(dtype), device="wgpu", symbolic=[False])


@pytest.mark.parametrize("record", FAMILIES["elementwise"], ids=lambda record: record.name)
def test_an_elementwise_function_takes_a_dtype_or_refuses_it_at_once(record):
    case, taken = record.cases[0], 0
    for dtype in DTYPES:
        g, data = sd.Graph(), np.array([[1], [2], [3]]).astype(dtype)
        try:
            (y,) = case.call(
                record.function, lambda _, g=g, data=data: g.constant(data, data.dtype)
            )
        except sd.DTypeError:
            continue
        exact = y.dtype.kind != "f" or record.name == "nextafter"
        (expected,) = case.call(record.oracle, lambda _, x=data if exact else data * 1.0: x)
        assert_close(sd.run(y, device="numpy"), expected)
        taken += 1
    assert taken


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("aB, bA", [(2, 3), (4, 5)]),
        ("ii", [(3, 3)]),
        ("iji->ij", [(3, 2, 3)]),
        ("iii,ij->j", [(3, 3, 3), (3, 2)]),
        (",i->i", [(), (3,)]),
        ("i,j->ji", [(2,), (3,)]),
        ("ij,ij->", [(2, 3), (2, 3)]),
        ("ij,ij->ij", [(1, 3), (2, 1)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,jk->ik", [(2, 0), (0, 4)]),
        ("ij,kl->i", [(1, 3), (2, 4)]),
        ("...i,...i", [(4, 1, 3), (2, 3)]),
        ("i...j->j...", [(2, 3, 4, 5)]),
        ("bhqd,bhkd->bqhk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ab,cd,bc,de,b->ea", [(2, 3), (4, 5), (3, 4), (5, 2), (3,)]),
    ],
)
def test_einsum(subscripts, shapes):
    check(lambda xp, *x: xp.einsum(subscripts, *x), *(floats(*shape) for shape in shapes))


def test_einsum_multiplies_the_smallest_pair_first(g):
    a, b, c = (g.placeholder(n, s) for n, s in zip("abc", [(99, 2), (2, 99), (99,)], strict=True))
    sd.einsum("ij,jk,k->i", a, b, c)
    assert max(output.size for node in g.nodes for output in node.outputs) == 2 * 99


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pads_of_any_width(mode):
    def call(xp, x):
        return [xp.pad(x, width, mode) for width in (0, 1, (4, 1), [[0, 9], [2, 0]], x.shape)]

    for shape in [(1, 2), (3, 4)]:
        check(call, floats(*shape))


@pytest.mark.parametrize("order", [2, 1, 0, 3, 0.5, -1, -2.5, np.inf, -np.inf])
def test_vector_norms(order):
    def call(xp, x):
        return (np.linalg if xp is np else sd).vector_norm(x, axis=-1, ord=order)

    check(call, np.float32([[3, -4, 1], [0, 2, -2], [0, 0, 0]]))


@pytest.mark.parametrize(
    "arguments",
    [(5,), (0,), (-3,), (2, 9, 3), (9, 2, -3), (0.5, 2), (1, 0, -0.3), (2**40, 2**40 + 3)],
)
def test_arange(g, arguments):
    assert_close(sd.run(sd.arange(*arguments, graph=g), device="numpy"), np.arange(*arguments))


@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_linspace_has_exact_ends(g, count, endpoint):
    result = sd.run(sd.linspace(0.1, -0.7, count, endpoint=endpoint, graph=g), device="numpy")
    expected = np.linspace(0.1, -0.7, count, endpoint=endpoint, dtype="float32")
    assert_close(result, expected)
    assert result[:1].tolist() == expected[:1].tolist()
    assert not endpoint or result[-1:].tolist() == expected[-1:].tolist()


def test_a_result_is_never_the_input_itself():
    """Or renaming it would rename the input."""
    for family in ("core", "elementwise", "lookups", "shaping"):
        for record in FAMILIES[family]:
            for case in record.cases:
                assert all(y.node is not None for y in Built(record, case).outputs), record.name


def test_questions_about_dtypes(g):
    half = g.placeholder("half", (2,), sd.float16)
    assert sd.finfo(half).max == 65504
    assert sd.iinfo("int64").min == -(2**63)
    assert (
        sd.result_type(half, sd.int64, 1.5) == (half + np.int64([2**40]) + 1.5).dtype == "float16"
    )
    assert sd.result_type(sd.uint8, 1) == sd.uint8
    assert sd.result_type(sd.bool, np.zeros(2)) == sd.result_type(1.5) == sd.float32
    assert sd.can_cast(sd.uint8, sd.int32)
    assert not sd.can_cast(half, sd.int64)
    assert sd.isdtype(sd.uint8, ("bool", "integral"))
    assert not sd.isdtype(sd.bool, "numeric")
    assert sd.broadcast_shapes((3, 1), 5, ()) == (3, 5)


METHODS = {
    (): "all any argmax cumsum flatten max prod ravel round squeeze std transpose",
    (2,): "all any argmax argmin cumprod cumsum mean min prod std sum var",
    (0, 2): "clip swapaxes",
    (2, 0, 1): "transpose",
    ((1, 2, 0),): "transpose",
    (0.5,): "dot",
}


@pytest.mark.parametrize(
    ("name", "args"), [(name, args) for args, names in METHODS.items() for name in names.split()]
)
def test_a_method_means_what_numpys_does(g, rng, name, args):
    x, data = g.placeholder("x", ("n", 1, 3)), rng.normal(size=(2, 1, 3)).astype("float32")
    data[0, 0, 1] = 0
    found = sd.run(getattr(x, name)(*args), {x: data}, device="numpy")
    assert_close(found, np.asarray(getattr(data, name)(*args)))


def test_only_a_static_axis_has_a_length(g):
    x = g.placeholder("x", ("n", 3))
    assert len(x.T) == 3
    with pytest.raises(sd.ShapeError, match=r"shape\[0\]"):
        len(x)

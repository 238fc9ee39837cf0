"""Declaring: leaves, names, inference, errors and display."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sdgraph as sd


def snapshot(g):
    return g.summary(), g.stream_count, len(g.updates)


class TestLeaves:
    def test_kinds_dtypes_and_lists(self, g):
        x = g.placeholder("x", ("batch", None, 3))
        w = g.parameter("w", value=np.ones((3, 2)))
        count = g.state("count", (), "int32")
        big = g.constant([2**40])
        assert [v.kind for v in (x, w, count, big)] == [
            "placeholder",
            "parameter",
            "state",
            "constant",
        ]
        assert [v.dtype.name for v in (x, w, count, big)] == [
            "float32",
            "float32",
            "int32",
            "int64",
        ]
        assert [v.name for v in g.parameters + g.placeholders] == ["w", "x"]
        assert g["w"] is w
        assert "w" in g
        assert "v" not in g

    def test_each_none_is_a_new_symbol(self, g):
        a, b = g.placeholder("a", (None, None)), g.placeholder("b", (None, "n"))
        assert len({*a.shape, *b.shape}) == 4

    def test_values_are_copied_in_and_out(self, g):
        data = np.zeros(3, "f")
        a, b = g.parameter("a", value=data), g.parameter("b", value=data)
        data[0] = a.value[1] = 9
        a.value = [1, 2, 3]
        assert (a.value.tolist(), b.value.tolist()) == ([1, 2, 3], [0, 0, 0])

    @pytest.mark.parametrize(
        ("value", "error"), [([1, 2], sd.ShapeError), (["a"] * 3, sd.DTypeError)]
    )
    def test_a_bad_assignment_changes_nothing(self, g, value, error):
        w = g.parameter("w", value=[1.0, 2.0, 3.0])
        with pytest.raises(error, match="'w'"):
            w.value = value
        assert w.value.tolist() == [1, 2, 3]

    def test_freezing(self, g):
        w, c = g.parameter("w", (2,)), g.constant([1.0], name="c")
        w.freeze(), c.unfreeze()
        assert [p.name for p in g.parameters] == ["c"]
        w.unfreeze()
        assert [p.name for p in g.parameters] == ["w", "c"]
        with pytest.raises(sd.DTypeError):
            g.constant([1]).unfreeze()

    def test_the_seed_decides_initial_values(self):
        def draw(seed):
            g = sd.Graph(seed)
            return g, g.parameter("a", (4, 4)), g.parameter("b", (4, 4))

        (g, a, b), (_, same, _), (_, other, _) = draw(1), draw(1), draw(2)
        assert (a.value == same.value).all()
        assert (a.value != b.value).all()
        assert (a.value != other.value).all()
        g.reset_parameters(2)
        assert (a.value == other.value).all()

    @pytest.mark.parametrize(
        ("init", "std"),
        [
            (sd.init.he_normal(), (2 / 900) ** 0.5),
            (sd.init.he_uniform(), (2 / 900) ** 0.5),
            (sd.init.glorot_uniform(), (2 / 1350) ** 0.5),
            (sd.init.lecun_normal(), (1 / 900) ** 0.5),
            (sd.init.truncated_normal(std=2), 2 * 0.8796),
            (sd.init.uniform(-3, 3), 3**0.5),
            (sd.init.orthogonal(), (1 / 900) ** 0.5),
        ],
    )
    def test_initialisers_have_their_spread(self, g, init, std):
        assert g.parameter("w", (3, 3, 100, 50), init=init).value.std() == pytest.approx(
            std, rel=0.02
        )


class TestNames:
    def test_scopes_nest_and_end(self, g):
        with g.scope("a"), g.scope("b"):
            y = (g.placeholder("x", ()) + 1).rename("y")
        assert (y.name, g.placeholder("z", ()).name) == ("a/b/y", "z")
        assert "a/b/x" in g

    def test_a_name_is_used_once(self, g):
        x = g.placeholder("x", ())
        for action in (lambda: g.parameter("x", ()), lambda: (x + 1).rename("x")):
            with pytest.raises(sd.GraphError, match="'x' is taken"):
                action()
        assert g["x"] is x

    def test_a_missing_name_gets_a_hint(self, g):
        g.placeholder("images", ())
        with pytest.raises(KeyError, match="did you mean 'images'"):
            g["image"]


class TestInference:
    def test_symbolic_arithmetic(self, g):
        x = g.placeholder("x", ("batch", "h", 6))
        batch, h, _ = x.shape
        assert sd.reshape(x, (batch * 2, -1)).shape == (2 * batch, 3 * h)
        assert sd.concat([x, x[:, 1:]], axis=1).shape[1] - h == x[:, :-1].shape[1]
        assert str(sd.reshape(x, (-1, 6)).shape) == "(batch * h, 6)"

    @pytest.mark.parametrize(
        ("left", "right", "expected"),
        [
            ("uint8", 1, "uint8"),
            ("int32", 0.5, "float32"),
            ("float16", 0.5, "float16"),
            ("bool", 1, "int32"),
            ("int64", np.ones(1, "float16"), "float16"),
            ("float32", np.ones(1), "float32"),
            ("uint8", np.ones(1, "int64"), "int32"),
        ],
    )
    def test_promotion(self, g, left, right, expected):
        x = g.placeholder("x", (1,), left)
        assert (x + right).dtype == (right + x).dtype == expected

    def test_a_scalar_that_does_not_fit_is_refused(self, g):
        with pytest.raises(sd.DTypeError, match="uint8"):
            g.placeholder("x", (), "uint8") + 256

    def test_an_error_has_the_op_the_need_the_values_and_the_line(self, g):
        a, b = g.placeholder("a", ("batch", 3)), g.parameter("b", (4, 5))
        with pytest.raises(sd.ShapeError) as caught:
            a @ b  # the offending line
        for part in (
            "matmul",
            "must match",
            "(batch, 3)",
            "(4, 5)",
            __file__,
            "the offending line",
        ):
            assert part in str(caught.value)

    @pytest.mark.parametrize(
        ("mistake", "error"),
        [
            (lambda x: x + np.ones(5), sd.ShapeError),
            (lambda x: x * sd.Graph().placeholder("x", ()), sd.GraphError),
            (lambda x: sd.sum(x, axis=2), sd.ShapeError),
            (lambda x: sd.where(x, 1, 2), sd.DTypeError),
            (lambda x: sd.layers.dense(x, 3, name="d", init="big"), sd.ConfigError),
            (lambda x: sd.grad(sd.exp(x), x), sd.GradientError),
            (lambda x: x.graph.apply("reshape", x, size=3), sd.ConfigError),
            (lambda x: x.graph.apply("no_such_op", x), sd.GraphError),
            (lambda x: sd.scan(lambda c, r: (sd.nn.dropout(r), r), 0.0, x), sd.ShapeError),
            (bool, sd.GraphError),
        ],
    )
    def test_a_failed_call_leaves_the_graph_as_it_was(self, g, mistake, error):
        x = g.placeholder("x", (2, 3))
        sd.exp(x)
        nodes, (_, *counts) = len(g.nodes), snapshot(g)
        with pytest.raises(error):
            mistake(x)
        assert len(g.nodes) - nodes == (error is sd.GradientError)  # its argument is not the call
        assert (len(g.leaves), *snapshot(g)[1:]) == (1, *counts)

    def test_apply_builds_an_op_from_its_property_map(self, g):
        x = g.placeholder("x", ("batch", 6))
        node = sd.reshape(x, (x.shape[0] * 2, 3)).node
        again = g.apply(node.op.name, x, **node.op.properties())
        assert (again.shape, again.node.op.config) == (node.outputs[0].shape, node.op.config)


class TestDisplay:
    @pytest.fixture
    def named(self, g):
        x, w = g.placeholder('x"\n<b>', ("batch", 3)), g.parameter("w", (3, 2))
        (x @ w * 2).rename("y")
        return g

    def test_summary(self, named):
        assert len(named.summary().splitlines()) == 7
        assert "(batch, 2)" in named.summary()
        assert "1 parameters of 6 values" in named.summary()

    def test_networkx(self, named):
        import networkx

        assert {'x"\n<b>', "w"} <= networkx.ancestors(named.to_networkx(), "y")

    def test_names_stay_text(self, named, monkeypatch):
        assert r'label="x\"\\n<b>\n' in named.to_dot()
        monkeypatch.setenv("PATH", "")
        assert "&lt;b&gt;" in named._repr_mimebundle_()["text/html"]


def test_a_scope_belongs_to_the_thread_that_opened_it(g):
    with g.scope("mine"), ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(g.parameter, "w", ()).result()
        assert (theirs.name, g.parameter("w", ()).name) == ("w", "mine/w")


class OwnInit(sd.Op):
    def __init__(self, factor):
        self.factor = factor

    def expand(self, x):
        return [x * self.factor]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, w: x.graph.parameter("v", (3,), init=np.ones(3)), "goes in value="),
        (lambda x, w: float(sd.sum(w)), "sd.run for its value"),
        (lambda x, w: OwnInit(2.0)(x), "must call Op.__init__"),
        (lambda x, w: sd.Executor(x, updates=[(w, 2 * w)]), "updates must be a dict"),
        (lambda x, w: sd.Executor(x, updates={"w": 2 * w}), "must be variables, got 'w'"),
        (lambda x, w: sd.Executor(x).plan({x: (-1, 3)}), "negative size"),
    ],
)
def test_habits_from_other_libraries_get_a_remedy(g, mistake, message):
    with pytest.raises(sd.Error, match=message):
        mistake(g.placeholder("x", ("batch", 3)), g.parameter("w", (3,)))


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: n * np.float32(0.5),
        lambda n: np.float32(2) - n,
        lambda n: n / np.int64(2),
        lambda n: 7.5 // n + 7.5 % n,
        lambda n: 0.5**n,
    ],
)
def test_a_symbolic_size_takes_any_real_number_on_either_side(g, formula):
    x = g.placeholder("x", ("n",))
    assert sd.run(formula(x.shape[0]), {x: np.ones(5)}, device="numpy") == formula(5)


def test_python_cannot_branch_on_a_size_that_is_not_known(g):
    (batch,) = g.placeholder("x", ("batch",)).shape
    assert batch + 1
    for size in (batch, batch % 2, batch - 1):
        with pytest.raises(sd.ShapeError, match=r"sd\.cond"):
            bool(size)

"""The one rewriter, copies into other graphs, and overlays."""

import gc
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import sdgraph as sd
from sdgraph.graph.copy_graph import copy_graph, copy_leaf
from sdgraph.graph.tape import Tape, on_overlay
from sdgraph.graph.transform import copy_node, transform
from tests.serialization.graphs import account, reloaded

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def run(outputs, **settings):
    return sd.run(outputs, {"x": X}, device="numpy", **settings)


@dataclass(frozen=True)
class Factor(sd.Config):
    factor: float


class Unregistered(sd.Op):
    config: Factor

    def expand(self, x):
        return [x * self.config.factor]


def everything():
    """Updates, random draws in nested subgraphs, a custom gradient, symbolic sizes, a gradient."""
    g = sd.Graph(seed=7)
    x = g.placeholder("x", ("batch", 3))
    h = sd.layers.batch_norm(sd.layers.dense(x, 3, name="dense"), name="norm")
    h = sd.custom_gradient(sd.round, lambda inputs, outputs, cotangents: cotangents, 4 * h)
    scale = g.parameter("scale", value=[1, 2, 3]).freeze()

    def step(total, row):
        noisy = sd.cond(row[0] > 0, lambda: sd.nn.dropout(row * scale), lambda: row / x.shape[0])
        return total + noisy, None

    total, _ = sd.scan(step, g.constant(np.ones(3, np.float32)), sd.nn.dropout(h, 0.2))
    loss = sd.sum(total * total).rename("loss")
    g.outputs = [loss, *sd.grad(loss, g.parameters)]
    return g


def test_a_rule_replaces_nodes_and_the_rest_is_copied_only_where_it_must_be(g):
    x = g.placeholder("x", ("batch", 3))
    kept = sd.exp(x)
    y = sd.sin(kept) + kept

    def rule(node, inputs):
        return [sd.cos(*inputs)] if node.op.name == "sin" else None

    same, new = transform([kept, y], rule)
    assert same is kept
    assert [node.op.name for node in g.nodes] == ["exp", "sin", "add", "cos", "add"]
    np.testing.assert_allclose(run(new), np.cos(np.exp(X)) + np.exp(X), rtol=1e-6)


def test_a_copy_draws_the_same_numbers_and_keeps_a_custom_gradient(g):
    x = g.placeholder("x", ("batch", 3))
    y = sd.custom_gradient(sd.nn.dropout, lambda xs, ys, seeds: [3 * seeds[0]], x)
    (copy,) = transform([y], copy_node)
    first, second, slope = run([y, copy, sd.grad(sd.sum(copy), x)], training=True)
    assert copy is not y
    assert 0 < np.count_nonzero(first) < first.size
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(slope, np.full_like(X, 3))


def test_updates_follow_a_copy_once_however_many_calls_share_it(g):
    x = g.placeholder("x", ("batch", 3))
    y = sd.layers.batch_norm(x, name="norm", momentum=0.5)
    replaced = {x: x + 10}
    outputs = [*transform([y + 1], replaced=replaced), *transform([y * 2], replaced=replaced)]
    run(outputs, training=True)
    np.testing.assert_allclose(g["norm/running_mean"].value, (X.mean(0) + 10) / 2, rtol=1e-6)


def test_a_copied_graph_is_the_same_in_all_that_a_file_keeps(tmp_path):
    g = everything()
    copy = copy_graph(g)
    assert account(copy) == account(g) == account(reloaded(copy, tmp_path))
    for _ in range(2):
        results = (run(each.outputs, training=True) for each in (g, copy))
        for expected, found in zip(*results, strict=True):
            np.testing.assert_array_equal(found, expected)
    assert account(copy) == account(g)
    assert sd.grad(copy["loss"], copy.parameters)[0] is copy.outputs[1]


def test_a_copied_graph_is_independent_and_lets_the_first_go():
    g = everything()
    g.outputs.append(sd.recompute(Unregistered(factor=2.0), g["x"]))
    copy, before, first = copy_graph(g), g["scale"].value, weakref.ref(g)
    copy["scale"].value = np.zeros(3)
    np.testing.assert_array_equal(g["scale"].value, before)
    del g
    gc.collect()
    assert first() is None
    y = copy.outputs[-1]
    np.testing.assert_allclose(run(y * (y.shape[0] / 2)), X * 5)


def test_a_hook_replaces_leaves_and_takes_no_name_that_the_graph_has(g):
    w = g.parameter("w", value=[1, 2, 3])
    y = (g.placeholder("x", ("batch", 3)) + w) * g.constant(2.0)

    def shifted(leaf, target):
        new = copy_leaf(leaf, target)
        return new + target.constant(1.0) + new if leaf is w else new

    copy = copy_graph(g, shifted)
    np.testing.assert_allclose(run(copy[y.name]), (X + np.float32([3, 5, 7])) * 2)
    assert all(copy[n.outputs[0].name].node.op == n.op for n in g.nodes)


def test_the_rule_of_a_copy_reaches_into_subgraphs(g):
    x = g.placeholder("x", ("batch", 3))
    sd.scan(lambda _, row: (None, sd.recompute(sd.sin, row)), None, sd.sin(x))[1].rename("y")
    copy = copy_graph(g, rule=lambda n, xs: [sd.cos(*xs)] if n.op.name == "sin" else None)
    np.testing.assert_allclose(run(copy["y"]), np.cos(np.cos(X)), rtol=1e-6)


def test_what_is_built_on_an_overlay_runs_and_leaves_the_graph_alone():
    g, twin = everything(), everything()
    before = account(g)

    def build(graph):
        count = graph.state("count", value=1.0)
        loss = sd.substitute(graph["loss"], {graph["x"]: graph["x"] * np.float32([1, 2, 3])})
        return count, [*sd.grad(loss * count + graph["loss"], graph.parameters)]

    with on_overlay(Tape.overlay(g)):
        count, gradients = build(g)
    later = sd.grad(sd.sum(gradients[0] * gradients[0]), count)
    assert account(g) == before
    twin_count, expected = build(twin)
    expected.append(sd.grad(sd.sum(expected[0] * expected[0]), twin_count))
    results = (run(each, training=True) for each in ([*gradients, later], expected))
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(g["norm/running_var"].value, twin["norm/running_var"].value)


def test_a_failed_call_leaves_nothing_on_an_overlay(g):
    x = g.placeholder("x", ("batch", 3))
    with on_overlay(Tape.overlay(g)) as overlay, pytest.raises(sd.GradientError):
        sd.grad(x, [x, g.state("unused", ())], cotangent=1)
    assert not overlay.nodes
    assert not overlay.shared


def test_a_gradient_error_lists_the_variables_that_were_not_reached(g):
    a, b, c = (g.parameter(name, ()) for name in "abc")
    with pytest.raises(sd.GradientError) as caught:
        sd.grad(b * sd.stop_gradient(c), {"a": a, "b": b, "c": c, "again": a})
    assert [x.name for x in caught.value.unused] == ["a", "c"]

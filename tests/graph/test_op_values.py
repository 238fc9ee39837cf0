"""Ops are values: equal by class and config, never changed, and able to plan themselves."""

import copy
import pickle
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import sdgraph as sd
from sdgraph.graph.op import OPS

Conv2D = sd.nn.Conv2D


@dataclass(frozen=True)
class FactorConfig(sd.Config):
    factor: float = 1.0


class Times(sd.ElementwiseOp):
    config: FactorConfig

    def expression(self, x):
        return f"{x} * {self.config.factor}"

    def reference(self, x):
        return [x * self.config.factor]


class KeepsFactor(sd.ElementwiseOp):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def expression(self, x):
        return f"{x} * {self.factor}"

    def reference(self, x):
        return [x * self.factor]


class KeepsFactorInASlot(KeepsFactor):
    __slots__ = ("factor",)


def test_ops_are_equal_by_class_and_config():
    op = Conv2D(stride=2)
    same = [Conv2D(stride=[2, 2]), Conv2D().replace(stride=2), copy.deepcopy(op)]
    assert {op, *same, pickle.loads(pickle.dumps(op))} == {op}
    assert op not in [Conv2D(), sd.nn.DepthwiseConv2D(stride=2), op.config, None]
    assert Times(factor=0.0) != Times(factor=-0.0)
    assert Times(factor=float("nan")) == Times(factor=float("nan"))


@pytest.mark.parametrize("kind", [KeepsFactor, KeepsFactorInASlot])
@pytest.mark.parametrize("device", ["numpy", "wgpu"])
def test_ops_with_attributes_of_their_own_are_never_merged(g, kind, device):
    x, double, triple = g.placeholder("x", (2,)), kind(2.0), kind(3.0)
    assert len({double, triple, double}) == 2
    results = sd.run([double(x), triple(x)], {x: [1, 2]}, device=device)
    np.testing.assert_array_equal(results, [[2, 4], [3, 6]])
    with pytest.raises(sd.UnsupportedError, match="keeps factor outside its config"):
        double.replace()


def test_replace_checks_the_properties_and_leaves_the_op_alone():
    op = Conv2D(stride=2)
    assert op.replace(padding="same").config == sd.nn.Conv2DConfig(stride=2, padding="same")
    assert op == Conv2D(stride=2)
    with pytest.raises(sd.ConfigError, match="did you mean 'stride'"):
        op.replace(strid=1)
    with pytest.raises(sd.ConfigError, match="stride must be"):
        op.replace(stride=0)
    for name in ("config", "stride"):
        with pytest.raises(AttributeError, match=r"op\.replace"):
            setattr(op, name, 1)


def test_the_backprop_op_knows_the_kernel_that_the_forward_op_read_from_its_weights(g):
    x, w = g.placeholder("x", ("n", 7, 7, 2)), g.parameter("w", (3, 2, 2, 4))
    y = sd.nn.conv2d(x, w, stride=2, padding="same")
    assert y.node.op.i_args() == [-1, -1, 2, 2, 0, 0, 1, 1, 1, 1]
    backprop = sd.grad(y.sum(), w).node.op
    assert backprop == sd.nn.Conv2DBp(kernel=(3, 2), stride=2, padding="same")
    assert backprop.i_args() == [3, 2, 2, 2, 0, 0, 1, 1, 1, 1]
    with pytest.raises(sd.UnsupportedError, match="no i_args"):
        Times().i_args()


def test_an_op_has_the_plan_that_a_graph_of_it_alone_has(g):
    op, target = Conv2D(stride=2), sd.DeviceInfo(schedule="cpu")
    x, w = g.placeholder("x", (2, 9, 9, 4), "float16"), g.placeholder("w", (3, 3, 4, 8), "float16")
    expected = sd.Executor(op(x, w)).plan({x: x.shape, w: w.shape}, target=target).dispatches
    for dtypes in ("float16", [np.float16, sd.float16]):
        found = op.plan(x.shape, w.shape, dtypes=dtypes, target=target).dispatches
        assert [(d.wgsl, d.workgroups) for d in found] == [(d.wgsl, d.workgroups) for d in expected]
    assert op.plan(x.shape, w.shape, target=target).dispatches[0].wgsl != expected[0].wgsl
    assert "* 2.5" in Times(factor=2.5).plan((100,)).dispatches[0].wgsl


def test_a_plan_refuses_what_the_op_would(g):
    with pytest.raises(sd.ShapeError, match="channels"):
        Conv2D().plan((1, 5, 5, 3), (3, 3, 4, 8))
    with pytest.raises(sd.ConfigError, match="one for each shape"):
        Times().plan((3,), dtypes=["float32"] * 2)
    with pytest.raises(sd.ShapeError, match="concrete"):
        Times().plan(g.placeholder("x", ("n",)).shape)
    with pytest.raises(sd.ConfigError, match="DeviceInfo"):
        Times().plan((3,), target="wgpu")


def test_a_plan_needs_no_adapter():
    script = "import sys, sdgraph as sd; sd.nn.Conv2D().plan((1, 5, 5, 3), (3, 3, 3, 8))"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'wgpu' not in sys.modules"], check=True
    )


def test_an_op_is_built_in_by_its_declaration_and_not_by_its_module_or_its_base():
    ours = [
        OPS[name] for name in sd.registered_ops() if OPS[name].__module__.startswith("sdgraph.")
    ]
    assert [op for op in ours if op.is_custom()] == []
    derived = type("Derived", (Conv2D,), {"__module__": "sdgraph.ops.nn"})
    assert derived.is_custom()
    assert not derived.rules_are_plain
    assert type("Plain", (sd.Op,), {"rules_are_plain": True}).rules_are_plain


def test_an_error_with_unused_variables_can_still_be_pickled(g):
    error = sd.GradientError("no path", unused=[g.parameter("w", (2,))])
    assert error.unused[0] is g["w"]
    assert g["w"] in error.unused and g.parameter("other", (7,)) not in error.unused
    assert str(pickle.loads(pickle.dumps(error))) == "no path"


def test_ops_whose_configs_differ_only_in_class_are_not_merged(g):
    class Twice(sd.Config):
        def factor(self):
            return 2

    class Thrice(Twice):
        def factor(self):
            return 3

    class Scale(sd.ElementwiseOp):
        config: Twice

        def reference(self, x):
            return [x * self.config.factor()]

    x = g.constant(1.0)
    assert Scale(Twice()) != Scale(Thrice())
    assert sd.run(Scale(Twice())(x) + Scale(Thrice())(x), device="numpy") == 5

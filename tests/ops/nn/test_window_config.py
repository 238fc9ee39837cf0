"""The configs of convolution and pooling: their checks, sizes, saved forms and ND4J's form."""

import json
import re

import numpy as np
import pytest

import sdgraph as sd
from sdgraph.nn import Conv2DConfig, ConvTranspose2DConfig, Pool2DConfig

COMMON = [
    *((name, value) for name in ("kernel", "stride", "dilation") for value in (0, (2, -1))),
    ("kernel", (1, 2, 3)),
    ("stride", 1.5),
    ("stride", 2**40),
    ("padding", 2**31),
    ("stride", True),
    ("dilation", ()),
    ("padding", "full"),
    ("padding", -1),
    ("padding", (1, 1, 1, 1)),
    ("padding", ((0, 1, 1), (0, 0))),
    ("data_format", "NWC"),
    ("strides", 2),
]
INVALID = [
    *((kind, *pair) for kind in (Conv2DConfig, Pool2DConfig) for pair in COMMON),
    (Conv2DConfig, "groups", 0),
    (Pool2DConfig, "kernel", None),
    (Pool2DConfig, "padding", ((0, 2), (0, 0))),
    (Pool2DConfig, "ceil_mode", "yes"),
    (ConvTranspose2DConfig, "output_padding", 1),
    (ConvTranspose2DConfig, "output_padding", -1),
    (sd.nn.Conv1DConfig, "data_format", "NHWC"),
    (sd.nn.Conv3DConfig, "stride", (1, 1)),
]


@pytest.mark.parametrize(("kind", "name", "value"), INVALID)
def test_an_invalid_config_names_the_field_and_its_value(kind, name, value):
    with pytest.raises(sd.ConfigError, match=f"{name}.*{re.escape(repr(value))}"):
        kind.from_properties({name: value})


def test_same_padding_leaves_no_choice_of_output_size():
    with pytest.raises(sd.ConfigError, match="output_padding must be 0 with padding='same', got 1"):
        ConvTranspose2DConfig(stride=2, padding="same", output_padding=1)


def test_equal_windows_make_equal_configs():
    assert Conv2DConfig(3, padding=1) == Conv2DConfig([3, 3], padding=np.ones((2,), int))
    assert Conv2DConfig(padding=0) == Conv2DConfig()
    assert sd.nn.Conv1DConfig(padding=(2, 0)).padding == ((2, 0),)


def test_the_default_stride_follows_the_kernel():
    assert Pool2DConfig().replace(kernel=3).output_size(9, 7) == (3, 2)


def test_output_sizes():
    assert Conv2DConfig(3, (2, 1), ((1, 0), (0, 0)), (1, 2)).output_size(8, 8) == (4, 4)
    assert Conv2DConfig(stride=2, padding="same").output_size(7, 8) == (4, 4)
    assert ConvTranspose2DConfig(3, 2, 1, output_padding=(1, 0)).output_size(4, 4) == (8, 7)
    assert Pool2DConfig(padding=(0, 1), ceil_mode=True).output_size(5, 5) == (3, 3)
    with pytest.raises(sd.ConfigError, match="kernel must be set"):
        Conv2DConfig().output_size(8, 8)
    with pytest.raises(sd.ShapeError, match="must fit"):
        Conv2DConfig(5).output_size(4, 8)


@pytest.mark.parametrize(
    "name",
    [f"{kind}{rank}d" for kind in ("conv", "conv_transpose", "avg_pool") for rank in (1, 2, 3)],
)
def test_every_field_survives_properties_and_files(g, rng, tmp_path, name):
    rank = int(name[-2])
    settings = {"kernel": (3, 2, 2)[:rank], "stride": 2, "dilation": 2}
    settings |= {"padding": ((2, 1), (0, 1), (1, 0))[:rank], "data_format": f"NC{'DHW'[-rank:]}"}
    shapes = [(2, 4, *(6, 5, 4)[:rank])]
    if "pool" in name:
        settings |= {"ceil_mode": True, "count_include_pad": True}
    else:
        settings |= {"groups": 2} | ({"output_padding": 1} if "transpose" in name else {})
        shapes.append((*settings["kernel"], 2, 4))
    inputs = [g.parameter(f"p{n}", value=rng.normal(size=s)) for n, s in enumerate(shapes)]
    y = getattr(sd.nn, name)(*inputs, **settings).rename("y")
    dx = sd.grad(sd.sum(y * y), inputs[0]).rename("dx")

    config = y.node.op.config
    defaults = type(config)().fields()
    assert all(value != defaults[field] for field, value in config.fields().items())
    assert config.from_properties(json.loads(json.dumps(config.properties()))) == config
    sd.save(g, tmp_path / "graph.sdg")
    loaded = sd.load(tmp_path / "graph.sdg")
    assert loaded["y"].node.op.config == config
    np.testing.assert_array_equal(*(sd.run(v, device="numpy") for v in (loaded["dx"], dx)))


@pytest.mark.parametrize(
    ("config", "i_args"),
    [
        (Conv2DConfig(), [-1, -1, 1, 1, 0, 0, 1, 1, 0, 1]),
        (Conv2DConfig(3, padding="same"), [3, 3, 1, 1, 0, 0, 1, 1, 1, 1]),
        (Conv2DConfig((2, 3), (4, 5), (6, 7), (8, 9), 1, "NCHW"), [2, 3, 4, 5, 6, 7, 8, 9, 0, 0]),
    ],
)
def test_i_args_both_ways(config, i_args):
    assert config.i_args() == i_args
    assert Conv2DConfig.from_i_args(i_args) == Conv2DConfig.from_i_args(np.array(i_args)) == config


@pytest.mark.parametrize("settings", [{"groups": 2}, {"padding": ((0, 1), (1, 1))}])
def test_what_i_args_cannot_say_is_refused(settings):
    with pytest.raises(sd.ConfigError, match=f"{next(iter(settings))} must be .*for i_args"):
        Conv2DConfig(**settings).i_args()


@pytest.mark.parametrize(
    ("i_args", "message"),
    [
        ([3, 3, 1, 1], "10 ints"),
        ([3, 3, 1, 1, 0, 0, 1, 1, 0, 0.5], "10 ints"),
        ([3, 3, 1, 1, 0, 0, 1, 1, 2, 0], "same must be 0 or 1, got 2"),
        ([3, 3, 1, 1, 0, 0, 1, 1, 0, 2], "format must be 0 or 1, got 2"),
        ([3, -1, 1, 1, 0, 0, 1, 1, 0, 0], r"kernel.*\(3, -1\)"),
    ],
)
def test_bad_i_args_are_refused(i_args, message):
    with pytest.raises(sd.ConfigError, match=message):
        Conv2DConfig.from_i_args(i_args)

import numpy as np
import pytest

import sdgraph as sd


def test_the_sizes_follow_from_the_inputs_and_the_fans_from_the_whole_projection(g):
    q, memory = g.placeholder("q", ("batch", "t", 64)), g.placeholder("m", ("batch", "s", 16))
    y = sd.layers.multi_head_attention(q, memory, num_heads=4, name="a", init=sd.init.he_normal())
    assert y.shape == q.shape
    assert {x.name: x.shape for x in g.parameters} == {
        "a/wq": (4, 16, 64),
        "a/wk": (4, 16, 16),
        "a/wv": (4, 16, 16),
        "a/wo": (4, 64, 16),
        **dict.fromkeys(["a/bq", "a/bk", "a/bv"], (4, 16)),
        "a/bo": (64,),
    }
    for name, inputs in {"a/wq": 64, "a/wk": 16, "a/wo": 64}.items():
        assert g[name].value.var() == pytest.approx(2 / inputs, rel=0.15)
    assert not g["a/bo"].value.any()


@pytest.mark.parametrize("layout", ["BTV", "TBV"])
def test_a_causal_layer_gives_a_prefix_what_it_gives_the_whole(g, rng, layout):
    x = g.constant(rng.normal(size=(5, 5, 6)))
    prefix = np.s_[:, :3] if layout == "BTV" else np.s_[:3]
    settings = {"num_heads": 2, "causal": True, "name": "a", "layout": layout}
    whole = sd.layers.multi_head_attention(x, **settings)
    part = sd.layers.multi_head_attention(x[prefix], **settings, reuse=True)
    np.testing.assert_allclose(*sd.run([whole[prefix], part], device="numpy"), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "num_heads must be"), ({"num_heads": 4}, "must divide"), ({"num_heads": 2, "x": 1}, "x")],
)
def test_bad_settings_create_nothing(g, settings, message):
    with pytest.raises(sd.ConfigError, match=message):
        sd.layers.multi_head_attention(g.placeholder("q", (2, 3, 6)), **settings)
    assert not g.parameters

"""Weights in npz and safetensors files, as other programs write and read them."""

import io
import json
import warnings
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import sdgraph as sd

both_formats = pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3) / 4


def write(path, arrays):
    np.savez(path, **arrays) if path.suffix == ".npz" else save_file(arrays, path)
    return path


def read(path):
    if path.suffix != ".npz":
        return load_file(path)
    with np.load(path) as archive:
        return dict(archive)


def model(seed):
    g = sd.Graph(seed)
    x = g.placeholder("x", ("batch", 2)) * g.constant([1.0, 2.0], name="scale")
    sd.nn.dropout(sd.layers.batch_norm(sd.layers.dense(x, 3, name="fc"), name="norm"), 0.5)
    g["fc/weight"].freeze()
    g.state("steps", value=np.int64(2**40 + seed))
    return g


@both_formats
def test_a_file_holds_the_parameters_and_states_by_name(tmp_path, suffix):
    source, target, path = model(1), model(2), tmp_path / f"w{suffix}"
    sd.save_weights(source, path)
    names = {"fc/weight", "fc/bias", "steps"}
    names |= {f"norm/{name}" for name in ("weight", "bias", "running_mean", "running_var")}
    assert set(read(path)) == names
    assert sd.load_weights(target, path) == ([], [])
    for name, array in read(path).items():
        np.testing.assert_array_equal(array, source[name].value, strict=True)
        np.testing.assert_array_equal(target[name].value, array, strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("order", "CF")
def test_npz_as_numpy_writes_it(g, tmp_path, save, dtype, order):
    w = g.parameter("w", (2, 3))
    save(tmp_path / "w.npz", w=WEIGHT.astype(dtype, order=order))
    sd.load_weights(g, tmp_path / "w.npz")
    np.testing.assert_array_equal(w.value, WEIGHT, strict=True)
    np.testing.assert_array_equal(sd.run(w + 1, device="numpy"), WEIGHT + 1)


def raw_safetensors(path, dtype, shape, data):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)


@both_formats
def test_bfloat16(g, tmp_path, suffix):
    w, path = g.parameter("w", (2, 2)), tmp_path / f"w{suffix}"
    words = np.array([[0x3F80, 0xC020], [0x7F00, 0x0000]], "<u2")
    if suffix == ".npz":
        np.savez(path, w=np.asfortranarray(words).view("V2"))
    else:
        raw_safetensors(path, "BF16", [2, 2], words.tobytes())
    sd.load_weights(g, path)
    assert w.value.tolist() == [[1.0, -2.5], [2.0**127, 0.0]]


def test_a_dtype_that_numpy_lacks_is_named(g, tmp_path):
    g.parameter("w", (2,))
    raw_safetensors(tmp_path / "w.safetensors", "F8_E4M3", [2], b"ab")
    with pytest.raises(sd.UnsupportedError, match="F8_E4M3"):
        sd.load_weights(g, tmp_path / "w.safetensors")


@both_formats
def test_a_mismatch_lists_every_name_and_changes_nothing(g, tmp_path, suffix):
    for name in ("good", "gone1", "gone2", "bent1", "bent2"):
        g.parameter(name, value=np.zeros((2, 3)))
    g.parameter("half", (), "float16")
    g.state("count", (), "int32")
    arrays = {"good": WEIGHT, "bent1": WEIGHT.reshape(3, 2), "bent2": WEIGHT[0]}
    arrays |= {"new1": WEIGHT, "new2": WEIGHT, "half": np.array(1e9), "count": np.array(0.5)}
    path = write(tmp_path / f"w{suffix}", arrays)
    with pytest.raises(sd.FormatError) as strict:
        sd.load_weights(g, path)
    with pytest.raises(sd.FormatError) as lenient:
        sd.load_weights(g, path, strict=False)
    for name in ("gone1", "gone2", "new1", "new2", "bent1", "bent2", "half", "count"):
        assert repr(name) in str(strict.value)
        assert (repr(name) in str(lenient.value)) == name.startswith(("bent", "half", "count"))
    assert not g["good"].value.any()


@both_formats
def test_without_strict_the_unmatched_names_are_returned(g, tmp_path, suffix):
    w, _ = g.parameter("w", (2, 3)), g.parameter("head", (2,))
    path = write(tmp_path / f"w{suffix}", {"w": WEIGHT, "old": WEIGHT})
    with warnings.catch_warnings(action="error"):
        assert sd.load_weights(g, path, strict=False) == (["head"], ["old"])
    np.testing.assert_array_equal(w.value, WEIGHT)
    with pytest.warns(UserWarning, match="nothing was loaded"):
        sd.load_weights(g, write(path, {"old": WEIGHT}), strict=False)


@pytest.mark.kernels
def test_an_executor_sees_loaded_weights_and_its_updates_are_saved(g, tmp_path):
    w = g.parameter("w", value=WEIGHT)
    step = sd.Executor(w, updates={w: w + 1})
    step.run()
    sd.save_weights(g, tmp_path / "w.npz")
    step.run()
    sd.load_weights(g, tmp_path / "w.npz")
    np.testing.assert_array_equal(step.run(), WEIGHT + 1)


@both_formats
def test_odd_names_stay_text(g, tmp_path, suffix):
    names = ["file", "allow_pickle", "../up", "/root", "a.npy", "a", "重み 1", 'q"\n', "dir/"]
    for number, name in enumerate(names):
        g.parameter(name, value=float(number))
    sd.save_weights(g, tmp_path / f"w{suffix}")
    for name in names:
        g[name].value = -1
    sd.load_weights(g, tmp_path / f"w{suffix}")
    assert [g[name].value for name in names] == list(range(len(names)))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(("suffix", "name"), [(".npz", "a\0b"), (".safetensors", "__metadata__")])
def test_a_name_that_the_format_cannot_hold_is_refused(g, tmp_path, suffix, name):
    g.parameter(name, (2,))
    with pytest.raises(sd.GraphError, match="rename"):
        sd.save_weights(g, tmp_path / f"w{suffix}")


def test_nothing_is_unpickled(g, tmp_path):
    g.parameter("w", (1,))
    np.savez(tmp_path / "w.npz", w=np.array([{}], object))
    with pytest.raises(sd.FormatError, match="unpickled"):
        sd.load_weights(g, tmp_path / "w.npz")
    with pytest.raises(sd.FormatError, match=r"safetensors\.torch\.save_file"):
        sd.load_weights(g, tmp_path / "model.pt")


def test_a_header_that_claims_terabytes_allocates_nothing(g, tmp_path):
    g.parameter("w", (2, 3))
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (1 << 21, 1 << 21)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    with pytest.raises(sd.FormatError, match="misshapen"):
        sd.load_weights(g, tmp_path / "w.npz")


def test_bad_arguments(g, tmp_path):
    with pytest.raises(sd.ConfigError, match="layout"):
        sd.save_weights(g, tmp_path / "w.npz", layout="keras")
    with pytest.raises(sd.ConfigError, match="flattened"):
        sd.load_weights(g, tmp_path / "w.npz", flattened="channels_first")
    with pytest.raises(sd.GraphError, match=r"sd\.Graph"):
        sd.save_weights(tmp_path / "w.npz", g)
    for name in ("w.npz", "w.safetensors"):
        with pytest.raises(FileNotFoundError):
            sd.load_weights(g, tmp_path / name)


def test_dotted_names_point_to_the_torch_layout(g, tmp_path):
    sd.layers.dense(g.placeholder("x", (1, 3)), 2, name="fc", bias=False)
    with pytest.raises(sd.FormatError, match="layout='torch'"):
        sd.load_weights(g, write(tmp_path / "w.npz", {"fc.weight": WEIGHT}))


@both_formats
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integers_for_a_float_weight_warn_of_their_scales(g, tmp_path, suffix, dtype):
    w, _ = g.parameter("w", (2,)), g.state("count", (2,), "int32")
    path = write(tmp_path / f"w{suffix}", dict.fromkeys(["w", "count"], np.array([3, 127], dtype)))
    with pytest.warns(UserWarning, match=rf"weights 'w' \({dtype}\), and .* scales") as caught:
        sd.load_weights(g, path)
    assert [each.filename for each in caught] == [__file__]
    assert w.value.tolist() == [3, 127]

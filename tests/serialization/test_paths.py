"""Every writer takes any path, and leaves the old file or the new one."""

import errno
import os
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import sdgraph as sd
from tests.serialization.systems import open_elsewhere, posix_only

every_writer = pytest.mark.parametrize(
    ("save", "suffix"),
    [(sd.save, ".sdg"), (sd.save_weights, ".npz"), (sd.save_weights, ".safetensors")],
)


@every_writer
def test_odd_paths(g, tmp_path, monkeypatch, save, suffix):
    w = g.parameter("w", value=[1.0, 2.0])
    monkeypatch.chdir(tmp_path)
    names = [stem + suffix for stem in ("a b", "модель 重み", "-x", "%s{0}", "n" * 100)]
    if (
        sys.platform == "linux"
    ):  # Windows limits a whole path, and only here may a name be any bytes
        names += [stem + suffix for stem in ("n" * 240, "\udcff")]
    for name in names:
        save(g, name)
        if suffix == ".sdg":
            assert sd.load(Path(name))["w"].value.tolist() == [1, 2]
        else:
            w.value = [0, 0]
            sd.load_weights(g, Path(name))
            assert w.value.tolist() == [1, 2]
    assert sorted(os.listdir()) == sorted(names)


@posix_only
@every_writer
def test_modes_and_links_are_treated_as_by_open(g, tmp_path, save, suffix):
    path, link, ordinary = tmp_path / f"g{suffix}", tmp_path / f"link{suffix}", tmp_path / "text"
    ordinary.write_text("")
    save(g, path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    empty = path.read_bytes()
    path.chmod(0o640)
    link.symlink_to(path)
    g.parameter("w", (2,))
    save(g, link)
    assert link.is_symlink()
    assert path.read_bytes() != empty
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@posix_only
@every_writer
def test_a_full_disk_leaves_the_old_file(g, tmp_path, save, suffix):
    import resource

    path = tmp_path / f"g{suffix}"
    save(g, path)
    old = path.read_bytes()
    g.parameter("w", value=np.ones(1 << 20))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(OSError, match=path.name) as raised:
            save(g, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert raised.value.errno == errno.EFBIG
    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


@posix_only
def test_a_process_killed_while_writing_leaves_the_old_file(g, tmp_path):
    path = tmp_path / "g.sdg"
    sd.save(g, path)
    old = path.read_bytes()
    script = """if True:
        import resource, signal, sys, sdgraph as sd
        g = sd.Graph()
        g.state("w", (1 << 20,))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        sd.save(g, sys.argv[1])
    """
    done = subprocess.run([sys.executable, "-c", script, path], cwd=Path(__file__).parents[2])
    assert done.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == old


def test_what_is_no_file(g, tmp_path):
    faults = [
        (tmp_path / "no" / "g.sdg", FileNotFoundError, r"no[/\\]+g\.sdg"),
        (tmp_path, IsADirectoryError, tmp_path.name),
        (3, sd.ConfigError, "a string or a Path"),
    ]
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        faults.append((tmp_path / "pipe", sd.ConfigError, "regular file"))
    for path, error, message in faults:
        with pytest.raises(error, match=message):
            sd.save(g, path)
        with pytest.raises(error, match=message):
            sd.load(path)
    with pytest.raises(sd.GraphError, match=r"sd\.Graph"):
        sd.save(tmp_path / "g.sdg", g)


@every_writer
def test_a_file_that_is_open_elsewhere_is_tried_again(g, tmp_path, monkeypatch, save, suffix):
    def pause(seconds):
        pauses.append(seconds)
        if lets_go:
            other_program.close()

    path, pauses, lets_go = tmp_path / f"g{suffix}", [], False
    save(g, path)
    old = path.read_bytes()
    g.parameter("w", (2,))
    monkeypatch.setattr("time.sleep", pause)
    with ExitStack() as other_program:
        other_program.enter_context(open_elsewhere(path, monkeypatch))
        with pytest.raises(PermissionError, match=rf"another program.*{path.name}"):
            save(g, path)
        assert 1 < sum(pauses) < 2
        assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])
        lets_go = True
        save(g, path)
    assert path.read_bytes() != old


@pytest.mark.parametrize(
    ("name", "writer"), [("m.ONNX", "sd.onnx.save"), ("m.npz", "save_weights")]
)
def test_the_suffix_of_another_format_warns(g, tmp_path, name, writer):
    trainer = sd.Trainer(g.parameter("w", ()) * 2, sd.optim.SGD())
    with pytest.warns(UserWarning, match=writer) as caught:
        sd.save(g, tmp_path / name)
        trainer.save(tmp_path / name)
    assert [each.filename for each in caught] == [__file__] * 2
    assert "w" in sd.load(tmp_path / name)

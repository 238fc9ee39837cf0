import json
import shutil
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from tests.train import ranks_job
from tests.train.networks import run_python

pytestmark = pytest.mark.peers


def run_two_ranks(*arguments):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    return run_python(ranks_job.__file__, *arguments, launcher=[mpiexec, "-n", "2"])


def test_two_ranks_train_as_one_process_does(tmp_path):
    job = run_two_ranks(tmp_path)
    assert job.returncode == 0, job.stderr
    assert [path.name for path in tmp_path.glob("*.csv")] == ["log0.csv"]
    first, second = (json.loads((tmp_path / f"rank{n}.json").read_text()) for n in range(2))
    assert first.pop("mask") != second.pop("mask")
    assert first == second

    alone = ranks_job.results(None, tmp_path)
    for name in first.keys() - {"noisy"}:
        assert_allclose(first[name], alone[name], rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("inside", "ZeroDivisionError"),
        ("outside", "a bug outside"),
        ("other arrays", "same arrays"),
        ("gradient", "a gradient is NaN or infinite"),
    ],
)
def test_a_rank_that_fails_ends_the_job(how, message):
    job = run_two_ranks("fail", how)
    assert job.returncode != 0
    assert message in job.stderr

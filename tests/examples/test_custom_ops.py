import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_ops.py"


def test_the_ops_pass_their_checks_train_and_reload():
    first, trained, loaded = runpy.run_path(str(EXAMPLE))["main"]()
    assert loaded == trained < first / 5

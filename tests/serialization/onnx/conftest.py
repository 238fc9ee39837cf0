import pytest

from benchmarks.onnx_score import node_tests


@pytest.fixture(scope="session")
def node_cases():
    """The onnx package's node tests, by name."""
    return {case.name: case for case in node_tests()}

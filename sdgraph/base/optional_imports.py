"""Imports an optional dependency at its first use."""

import importlib
from typing import Any

from sdgraph.base.errors import UnsupportedError
from sdgraph.base.public_names import importing_late


def import_extra(module: str, extra: str) -> Any:
    """The module, or an error that says which of sdgraph's extras installs it."""
    try:
        with importing_late():
            return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"this needs {module.partition('.')[0]}, which cannot be imported ({error}); in the "
            f"sdgraph checkout, run: pip install '.[{extra}]'"
        ) from error

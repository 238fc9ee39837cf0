"""Public names: those that a namespace collects from its files, and those of made functions."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def star_exports(package: str) -> list[str]:
    """The names in the `__all__` of the package's modules that the package itself has imported."""
    namespace = vars(sys.modules[package])
    modules = [
        found for name, found in list(sys.modules.items()) if name.rpartition(".")[0] == package
    ]
    return sorted(
        {
            name
            for module in modules
            for name in getattr(module, "__all__", ())
            if namespace.get(name) is getattr(module, name)
        }
    )


def named(function: Function, name: str, doc: str) -> Function:
    """A function that a factory made, with the name and the docstring that users will see."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function

"""Public names: collected from a package's files, imported late, or given to made functions."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from sdgraph.base.interrupts import import_whole

Function = TypeVar("Function", bound=Callable[..., Any])


def star_exports(package: str) -> list[str]:
    """The names in the `__all__` of the package's modules that the package itself has imported."""
    namespace = vars(sys.modules[package])
    modules = [found for name, found in list(sys.modules.items()) if name.startswith(package + ".")]
    return sorted(
        {
            name
            for module in modules
            for name in getattr(module, "__all__", ())
            if name in namespace and namespace[name] is getattr(module, name)
        }
    )


def on_first_use(
    package: str, modules: Sequence[str], members: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for some of its modules, and names in others."""
    namespace = vars(sys.modules[package])
    homes = {name: name for name in modules}
    homes |= {name: module for module, names in members.items() for name in names}
    one_at_a_time = threading.RLock()  # threads that enter a package by two files can deadlock

    def find(name: str) -> Any:
        if name not in homes:
            message = f"module {package!r} has no attribute {name!r}"
            raise AttributeError(message, name=name, obj=sys.modules[package])
        with one_at_a_time:
            module = import_whole(f"{package}.{homes[name]}")
        namespace[name] = module if name in modules else getattr(module, name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *homes})


def named(function: Function, name: str, doc: str) -> Function:
    """A function that a factory made, with the name and the docstring that users will see."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function

"""Public names: collected from a package's files, imported late, or given to made functions."""

import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

from sdgraph.base.interrupts import Uninterrupted

Function = TypeVar("Function", bound=Callable[..., Any])

_one_at_a_time = threading.RLock()  # threads that enter a package by two files can deadlock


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


def publish(namespace: str, *modules: ModuleType) -> list[str]:
    """Give the module `namespace` the names in each module's `__all__`, and return them.

    Editors would follow a star import, and offer every name in those modules, public or not. They
    cannot follow this, and read the namespace's generated stub instead.
    """
    members = {name: getattr(module, name) for module in modules for name in module.__all__}
    vars(sys.modules[namespace]).update(members)
    return sorted(members)


@contextmanager
def importing_late() -> Iterator[None]:
    """A block for an import on first use. A Ctrl-C cannot leave the module half made."""
    with _one_at_a_time, Uninterrupted():
        yield


def on_first_use(
    package: str, members: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which import its modules when they are asked for.

    `members` has, for some of those modules, the names in it that the package offers as its own.
    """
    namespace = vars(sys.modules[package])
    homes = {name: module for module, names in members.items() for name in names}

    def find(name: str) -> Any:
        module = f"{package}.{homes.get(name, name)}"
        if name not in homes and not (name.isalpha() and importlib.util.find_spec(module)):
            message = f"module {package!r} has no attribute {name!r}"
            raise AttributeError(message, name=name, obj=sys.modules[package])
        with importing_late():
            found = importlib.import_module(module)
        namespace[name] = getattr(found, name) if name in homes else found
        return namespace[name]

    return find, lambda: sorted({*namespace, *namespace["__all__"]})


def named(function: Function, name: str, doc: str) -> Function:
    """A function that a factory made, with the name and the docstring that users will see."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function

"""Collects a namespace's public names from the files that define them."""

import sys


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

"""Describes the public surface: every name, signature, base class and command-line flag.

`surface.json` is that of the last release, and stands for the programs that users have written.
Write it again only from a checkout of a new release, once its test passes there:

    python -m tests.released.surface > tests/released/surface.json
"""

import argparse
import dataclasses
import inspect
import json
import re

import numpy as np

import sdgraph as sd
from sdgraph.cli import command

#: Special methods that only make a class work, and that no program calls.
_PLUMBING = {"__init__", "__new__", "__init_subclass__", "__post_init__", "__class_getitem__"}
_PLUMBING |= {"__setattr__", "__delattr__", "__repr__", "__replace__", "__annotate_func__"}


def surface():
    """A dict from each public path, such as `sd.Graph.parameter`, to what is promised of it."""
    found = dict(_module("sd", sd))
    for path, instance in _samples().items():
        found |= _members(path, type(instance))
        own = [name for name in getattr(instance, "__dict__", ()) if not name.startswith("_")]
        found |= {f"{path}.{name}": {} for name in own if f"{path}.{name}" not in found}
    return dict(sorted((found | dict(_command_line())).items()))


def _module(path, module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from _module(f"{path}.{name}", member)
        elif inspect.isclass(member):
            yield f"{path}.{name}", _signature(member) | {"bases": _public_bases(member)}
            yield from _members(f"{path}.{name}", member).items()
        else:
            yield f"{path}.{name}", _signature(member) if inspect.isroutine(member) else {}


def _members(path, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("sdgraph")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    found = {}
    for name in names - _PLUMBING:
        member = getattr(kind, name, None)
        if inspect.isroutine(member) and callable(member) and re.fullmatch(r"[^_].*|__\w+__", name):
            found[f"{path}.{name}"] = {} if name.startswith("__") else _signature(member)
        elif not name.startswith("_"):
            found[f"{path}.{name}"] = {"settable": True} if getattr(member, "fset", None) else {}
    return found


def _public_bases(kind):
    modules = [sd, *(x for name in sd.__all__ if inspect.ismodule(x := getattr(sd, name)))]
    public = {name for module in modules for name in module.__all__}
    bases = kind.__mro__[1:-1]
    return [b.__name__ for b in bases if b.__module__ == "builtins" or b.__name__ in public]


def _signature(function):
    """Each parameter as `[name, kind]`, followed by the text of its default if it has one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an error's class, which takes what its built-in base does
        return {}
    return {
        "parameters": [
            [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [_text(p.default)])]
            for p in parameters
        ]
    }


def _text(default):
    return re.sub(r" at 0x\w+", "", repr(default))


def _samples():
    """An object of each class that has attributes of its own, or that only a call can give."""
    g = sd.Graph()
    x, w = g.placeholder("x", (2,)), g.parameter("w", (2,))
    loss = (x * w).sum()
    feeds, device = {x: np.ones(2)}, sd.Device("wgpu")
    executor = sd.Executor(loss, device=device)
    plan, profile = executor.plan(feeds), executor.profile(feeds, rounds=1)
    trainer = sd.Trainer(loss, sd.optim.SGD(0.1), device=device)
    kernel = device.kernel("@compute @workgroup_size(1) fn main() {}")
    public = (g, x, loss.node, executor, trainer, trainer.history, device, device.zeros(1), plan)
    return {f"sd.{type(each).__name__}": each for each in public} | {
        "x.at[key]": x.at[0],
        "device.stats": device.stats,
        "device.context()": device.context(),
        "device.kernel()": kernel,
        "plan.memory": plan.memory,
        "plan.outputs[0]": plan.outputs[0],
        "executor.profile()": profile,
        "profile.timings[0]": profile.timings[0],
    }


def _command_line():
    (commands,) = (a for a in command._parser()._actions if isinstance(a.choices, dict))
    for name, parser in [("", command._parser()), *commands.choices.items()]:
        for action in parser._actions:
            described = {"arguments": action.nargs, "required": action.required}
            if action.choices is not None:
                described["choices"] = sorted(action.choices)
            if not isinstance(action, argparse._HelpAction):
                for flag in action.option_strings or [action.dest]:
                    yield " ".join(filter(None, ["sdgraph", name, flag])), described


if __name__ == "__main__":
    lines = (f"{json.dumps(path)}: {json.dumps(entry)}" for path, entry in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")

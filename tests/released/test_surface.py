"""A program that was written against the last release still finds all that it uses."""

import json
from pathlib import Path

import pytest

import sdgraph as sd
from tests.released.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text(encoding="utf-8"))
POSITIONAL = ("positional_only", "positional_or_keyword")
BY_NAME = ("positional_or_keyword", "keyword_only")


def breaks(released, current):
    """Each way in which `current` fails a program that was written for `released`."""
    for path, old in released.items():
        if (new := current.get(path)) is None:
            yield f"{path} is gone"
            continue
        for key, promised in old.items():
            if key == "parameters":
                yield from (f"{path}: {why}" for why in refused_calls(promised, new.get(key, [])))
            elif key in ("bases", "choices"):
                yield from (f"{path} has lost {x}" for x in promised if x not in new.get(key, []))
            elif new.get(key) != promised:
                yield f"{path} has another {key}"
    for path, new in current.items():
        if new.get("required") and path not in released:
            subcommand = " ".join(path.split()[:2]) + " "
            if any(old.startswith(subcommand) for old in released):
                yield f"{path} is new, and required"


def refused_calls(old, new):
    kinds = {kind for _, kind, *_ in new}
    by_name = {each[0]: each for each in new if each[1] in BY_NAME}
    by_place = [each for each in new if each[1] in POSITIONAL]
    matched = []
    for place, (name, kind, *default) in enumerate(old):
        if kind.startswith("var_"):
            if kind not in kinds:
                yield f"it no longer takes *{name}"
            continue
        now = by_name.get(name)
        if kind in POSITIONAL:
            at_place = by_place[place] if place < len(by_place) else None
            now = at_place if kind == "positional_only" or at_place is now else None
        if now is None:
            yield f"{name} can no longer be passed as it was"
        elif default and now[2:] != default:
            yield f"{name} has another default"
        matched.append(now)
    for each in new:
        if each not in matched and len(each) == 2 and not each[1].startswith("var_"):
            yield f"{each[0]} is new, and has no default"


def test_nothing_that_was_released_has_changed():
    assert len(RELEASED) > 1000
    assert list(breaks(RELEASED, surface())) == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda x, axis, *, dtype=None, keepdims=False: x,
        lambda x, /, axes=None, *, dtype=None, keepdims=False: x,
        lambda x, /, dtype=None, axis=None, *, keepdims=False: x,
        lambda x, /, *, axis=None, dtype=None, keepdims=False: x,
        lambda x, /, axis=None, *, dtype=None, keepdims=True: x,
        lambda x, /, axis=None, *, dtype=None: x,
        lambda x, /, axis=None, *, dtype=None, keepdims=False, where: x,
    ],
)
def test_a_changed_signature_is_noticed(changed, monkeypatch):
    monkeypatch.setattr(sd, "sum", changed)
    assert {why.split(":")[0] for why in breaks(RELEASED, surface())} == {"sd.sum"}


def test_a_wider_signature_is_no_break(monkeypatch):
    monkeypatch.setattr(sd, "sum", lambda a, axis=None, dtype=None, keepdims=False, where=None: a)
    assert list(breaks(RELEASED, surface())) == []


def test_a_lost_method_and_a_lost_flag_are_noticed(monkeypatch):
    monkeypatch.delattr(sd.Graph, "summary")
    monkeypatch.setattr("sdgraph.cli.check.add_arguments", lambda parser: None)
    found = set(breaks(RELEASED, surface()))
    assert {"sd.Graph.summary is gone", "sdgraph check --family is gone"} <= found

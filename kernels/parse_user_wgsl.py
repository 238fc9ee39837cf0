"""Reads what a user's WGSL declares: its bindings and the size of its workgroups.

This is no validator. It is right about valid WGSL, and skips what it cannot make out, so that bad
text gets the compiler's own message.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sdgraph.base.dtypes import DType, float32
from sdgraph.base.errors import DTypeError

_COMMENT_MARK = re.compile(r"//|/\*|\*/|\n")
_CONSTANT = re.compile(r"\b(?:const|override)\s+(\w+)\s*(?::[^=]*)?=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\bvar\s*<\s*(storage|uniform)([^>]*)>\s*(\w+)\s*:(.*)", re.DOTALL)
_MAIN = re.compile(r"\bfn\s+main\s*\(")
_ELEMENT = re.compile(r"(?:array<)?(?:(?:vec\d<|mat\dx\d<)?([fi])32|(?:vec\d|mat\dx\d)([fi]))\b")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"u32": int, "i32": int, "min": min, "max": max}


class Declared(NamedTuple):
    """One buffer of a shader. `access` is `"read"`, `"read_write"` or `"uniform"`."""

    group: int
    binding: int
    name: str
    access: str
    type: str

    def __str__(self) -> str:
        return f"binding {self.binding} ({self.name!r})"

    def require_dtype(self, dtype: DType, shader: str) -> None:
        """Refuse an array whose bits the shader would take for another kind of number."""
        match = _ELEMENT.match(self.type)
        element = match and (match[1] or match[2])
        if (element == "f" and dtype != float32) or (element == "i" and dtype.kind == "f"):
            raise DTypeError(
                f"{self} of {shader} has the type {self.type}, but its array is {dtype}; convert "
                "the array, or declare u32 elements to get its raw words"
            )


class Declarations(NamedTuple):
    """The buffers in order of binding, and the workgroup size of `main` if it can be worked out."""

    buffers: list[Declared]
    workgroup_size: tuple[int, int, int] | None


def read_declarations(source: str) -> Declarations:
    """What `source` declares at module scope."""
    items = _module_items(_without_comments(source))
    constants = {match[1]: match[2] for item in items if (match := _CONSTANT.search(item))}
    buffers, size = [], None
    for item in items:
        if variable := _VARIABLE.search(item):
            group, binding = (_attribute(name, item, constants) for name in ("group", "binding"))
            space, mode, name, type_ = variable.groups()
            access = space if space == "uniform" else "read_write" if "write" in mode else "read"
            if group and binding:
                buffers.append(Declared(group[0], binding[0], name, access, "".join(type_.split())))
        elif _MAIN.search(item) and (sizes := _attribute("workgroup_size", item, constants)):
            x, y, z, *_ = (*sizes, 1, 1)
            size = x, y, z
    return Declarations(sorted(buffers), size)


def _without_comments(source: str) -> str:
    """Block comments nest, and neither kind of comment starts inside the other."""
    kept, start, depth, in_line = [], 0, 0, False
    for mark in _COMMENT_MARK.finditer(source + "\n"):
        if not depth and not in_line and mark[0] != "*/":
            kept.append(source[start : mark.start()])
            start = mark.end()
            depth, in_line = int(mark[0] == "/*"), mark[0] == "//"
        elif in_line:
            start, in_line = mark.end(), mark[0] != "\n"
        elif depth:
            start, depth = mark.end(), depth + {"/*": 1, "*/": -1}.get(mark[0], 0)
    return " ".join(kept)


def _module_items(source: str) -> list[str]:
    """The declarations at module scope, without the bodies of functions and structs."""
    items, depth = [], 0
    for text, end in re.findall(r"([^;{}]*)([;{}])", source):
        if depth == 0:
            items.append(text)
        depth += (end == "{") - (end == "}")
    return items


def _attribute(name: str, item: str, constants: Mapping[str, str]) -> list[int]:
    """The values of the arguments of `@name(...)`, or none if they are missing or too involved."""
    match = re.search(rf"@\s*{name}\s*(\(.*?\))\s*(?=@|\bvar\b|\bfn\b)", item, re.DOTALL)
    try:
        value = _evaluate(_parse(match[1]), constants) if match else []
        return [operator.index(n) for n in (value if isinstance(value, list) else [value])]
    except (SyntaxError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
        return []


def _parse(text: str) -> ast.expr:
    """A constant expression of WGSL is one of Python, but for suffixes and type parameters."""
    text = re.sub(r"\b(0[xX][\da-fA-F]+|\d+)[iu]\b", r"\1", text)
    return ast.parse(re.sub(r"<\s*[iu]32\s*>", "", text).strip(), mode="eval").body


def _evaluate(tree: ast.expr, constants: Mapping[str, str]) -> Any:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(number):
                return number
            case ast.Name(name):
                return value(_parse(constants[name]))
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](
                    operator.index(value(left)), operator.index(value(right))
                )
            case ast.Tuple(parts):
                return [value(part) for part in parts]
            case ast.Call(ast.Name(name), parts):
                values = [value(part) for part in parts]
                return values if name.startswith("vec") else _FUNCTIONS[name](*values)
            case ast.Attribute(vector, component):
                return value(vector)["xyzw".index(component)]
        raise ValueError(node)

    return value(tree)

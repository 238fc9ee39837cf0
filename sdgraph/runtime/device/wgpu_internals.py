"""Saves about a second of every process's first run.

wgpu names C types as text, and cffi parses each new name with a full C parser, behind a prelude of
all of WebGPU's type names. Nearly all are a declared name, or a pointer to or array of one, and
those can be looked up, as can the arguments of its callbacks. This touches only wgpu's own `FFI`,
and does nothing if cffi has changed.
"""

import re
from typing import Any

_PLAIN = re.compile(r"(\w+)( const)? ?(\*|\[\])?")
_CALLBACK = re.compile(r"void\(([^()]+)\)")


def look_up_plain_c_types() -> None:
    """Have wgpu's `FFI` parse only the type names that need it."""
    try:
        from cffi import model
        from wgpu.backends.wgpu_native._ffi import ffi

        parser = ffi._parser
        parse, declarations = parser.parse_type, parser._declarations
    except (ImportError, AttributeError):
        return

    def parse_type(text: str) -> Any:
        if callback := _CALLBACK.fullmatch(text):
            arguments = tuple(map(parse_type, callback[1].split(",")))
            return model.RawFunctionType(arguments, model.void_type, False)
        match = _PLAIN.fullmatch(text.strip())
        if match is None:
            return parse(text)
        name, constant, suffix = match.groups()
        if name == "void":
            found = model.void_type
        elif name in model.PrimitiveType.ALL_PRIMITIVE_TYPES:
            found = model.PrimitiveType(name)
        elif f"typedef {name}" in declarations:
            found, _ = declarations[f"typedef {name}"]
        else:
            return parse(text)
        if suffix == "*":
            return parser._get_type_pointer(found, model.Q_CONST if constant else 0)
        return model.ArrayType(found, None) if suffix else found

    parser.parse_type = parse_type

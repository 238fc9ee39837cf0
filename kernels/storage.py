"""How each dtype lies in a buffer, and the WGSL that reads and writes it.

A bool or a uint8 takes a whole word, two float16 share one, and an int64 takes two, low first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdgraph.base.dtypes import Array, DType, bool_, float16, int64, uint8
from sdgraph.kernels.library import define
from sdgraph.kernels.scalars import wgsl_type

#: The elements that one vector access moves.
VECTOR = 4


def stored_dtype(dtype: DType) -> DType:
    """The NumPy dtype with the same layout as `dtype` has on a device."""
    return np.dtype(np.uint32) if dtype in (bool_, uint8) else dtype


def stored_bytes(count: int, dtype: DType) -> int:
    """The bytes that `count` elements take, in whole words."""
    return -(-count * stored_dtype(dtype).itemsize // 4) * 4


def to_stored(array: Array) -> Array:
    """The bytes that hold `array` on a device."""
    flat = np.ascontiguousarray(array, stored_dtype(array.dtype)).reshape(-1).view(np.uint8)
    return np.pad(flat, (0, 2)) if flat.size % 4 else flat


def from_stored(data: memoryview, shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array with the elements that a device holds as `data`."""
    return np.frombuffer(data, stored_dtype(dtype), math.prod(shape)).astype(dtype).reshape(shape)


@dataclass
class Binding:
    """One buffer of a shader. A `vector` binding is an array of groups of four elements."""

    name: str
    dtype: DType
    vector: bool
    written: bool = False
    #: Whether neighbouring invocations write the two halves of one word.
    atomic: bool = False

    def declaration(self, number: int) -> str:
        """The line that declares it as binding `number`."""
        if self.dtype == float16:
            element = "vec2<u32>" if self.vector else "atomic<u32>" if self.atomic else "u32"
        else:
            element = "u32" if self.dtype == bool_ else wgsl_type(self.dtype)
            element = f"vec4<{element}>" if self.vector else element
        access = "read_write" if self.written else "read"
        return f"@group(0) @binding({number}) var<storage, {access}> {self.name}: array<{element}>;"

    def read_vector(self, group: str) -> str:
        """The four elements of a group."""
        if self.dtype == float16:
            return f"unpack_f16({self.name}[{group}])"
        return f"{self.name}[{group}]" + (" != vec4(0u)" if self.dtype == bool_ else "")

    def read(self, address: str) -> str:
        """One element."""
        if self.vector:
            return f"({self.read_vector(f'({address}) >> 2u')})[({address}) & 3]"
        if self.dtype == float16:
            word = f"{self.name}[({address}) >> 1u]"
            word = f"atomicLoad(&{word})" if self.atomic else word
            return f"half_f16({word}, {address})"
        return f"{self.name}[{address}]" + (" != 0u" if self.dtype == bool_ else "")

    def write_vector(self, group: str, values: Sequence[str]) -> str:
        """The statement that writes the four elements of a group."""
        vector = f"vec4({', '.join(values)})"
        if self.dtype in (float16, bool_):
            vector = f"pack_f16({vector})" if self.dtype == float16 else f"vec4<u32>({vector})"
        return f"{self.name}[{group}] = {vector};"

    def write(self, address: str, value: str) -> str:
        """The statement that writes one element."""
        if self.dtype == float16:
            word = f"&{self.name}[({address}) >> 1u]"
            return f"atomicXor({word}, change_f16(atomicLoad({word}), {address}, {value}));"
        return f"{self.name}[{address}] = {f'u32({value})' if self.dtype == bool_ else value};"


def can_vectorise(dtype: DType) -> bool:
    """Whether WGSL has a type for four elements of `dtype`."""
    return dtype != int64


define("""
    fn unpack_f16(words: vec2<u32>) -> vec4<f32> {
        return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
    }

    fn pack_f16(x: vec4<f32>) -> vec2<u32> {
        return vec2(pack2x16float(x.xy), pack2x16float(x.zw));
    }

    fn half_f16(word: u32, address: i32) -> f32 {
        return unpack2x16float(word >> (u32(address & 1) * 16u)).x;
    }

    // The bits to flip in `word` so that its half at `address` holds `x`.
    fn change_f16(word: u32, address: i32, x: f32) -> u32 {
        return (word ^ pack2x16float(vec2(x))) & (0xffffu << (u32(address & 1) * 16u));
    }
""")

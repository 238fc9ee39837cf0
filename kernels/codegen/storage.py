"""How each dtype lies in a buffer, and the WGSL that reads and writes it.

A bool or a uint8 takes a whole word, two float16 share one, and an int64 takes two, low first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sdgraph.base.dtypes import Array, DType, bool_, float16, int64, uint8
from sdgraph.kernels.codegen.library import define
from sdgraph.kernels.codegen.scalars import wgsl_type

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


@dataclass(frozen=True)
class Segments:
    """A buffer is bound as `count` ranges, each of `nbytes` but the last."""

    count: int = 1
    nbytes: int = 0


@dataclass
class Binding:
    """One buffer of a shader. A `vector` binding is an array of groups of four elements."""

    name: str
    dtype: DType
    vector: bool
    segments: Segments
    written: bool = False
    #: Whether neighbouring invocations write the two halves of one word.
    atomic: bool = False

    def declaration(self, number: int) -> str:
        """The text that declares it, as binding `number` and one more for each further segment."""
        item = f"atomic<{self._item}>" if self.atomic else self._item
        access = "read_write" if self.written else "read"
        names = [self.name, *(f"{self.name}_{n}" for n in range(1, self.segments.count))]
        lines = [
            f"@group(0) @binding({number + n}) var<storage, {access}> {name}: array<{item}>;"
            for n, name in enumerate(names)
        ]
        return "\n".join(lines + self._accessors(names) if len(names) > 1 else lines)

    def read_vector(self, group: str) -> str:
        """The four elements of a group."""
        if self.dtype == float16:
            return f"unpack_f16({self._get(group)})"
        return self._get(group) + (" != vec4(0u)" if self.dtype == bool_ else "")

    def read(self, address: str) -> str:
        """One element."""
        if self.vector:
            return f"({self.read_vector(f'({address}) >> 2u')})[({address}) & 3]"
        if self.dtype == float16:
            return f"half_f16({self._get(f'({address}) >> 1u')}, {address})"
        return self._get(address) + (" != 0u" if self.dtype == bool_ else "")

    def write_vector(self, group: str, values: Sequence[str]) -> str:
        """The statement that writes the four elements of a group."""
        vector = f"vec4({', '.join(values)})"
        if self.dtype in (float16, bool_):
            vector = f"pack_f16({vector})" if self.dtype == float16 else f"vec4<u32>({vector})"
        return self._put(group, vector)

    def write(self, address: str, value: str) -> str:
        """The statement that writes one element."""
        if self.dtype == float16:
            word = f"({address}) >> 1u"
            return self._put(word, f"change_f16({self._get(word)}, {address}, {value})")
        return self._put(address, f"u32({value})" if self.dtype == bool_ else value)

    @property
    def _item(self) -> str:
        """The type of the array's items."""
        if self.dtype == float16:
            return "vec2<u32>" if self.vector else "u32"
        element = "u32" if self.dtype == bool_ else wgsl_type(self.dtype)
        return f"vec4<{element}>" if self.vector else element

    def _get(self, item: str, segment: str | None = None) -> str:
        if segment is None and self.segments.count > 1:
            return f"get_{self.name}({item})"
        place = f"{segment or self.name}[{item}]"
        return f"atomicLoad(&{place})" if self.atomic else place

    def _put(self, item: str, value: str, segment: str | None = None) -> str:
        """For an atomic binding, `value` is the bits to flip."""
        if segment is None and self.segments.count > 1:
            return f"put_{self.name}({item}, {value});"
        place = f"{segment or self.name}[{item}]"
        return f"atomicXor(&{place}, {value});" if self.atomic else f"{place} = {value};"

    def _accessors(self, names: list[str]) -> list[str]:
        """The functions that find an item's segment."""
        items = self.segments.nbytes // stored_bytes(VECTOR if self.vector else 1, self.dtype)

        def function(signature: str, statement: Callable[[str, str], str]) -> str:
            *first, last = (statement(f"i - {n * items}", name) for n, name in enumerate(names))
            tests = (f"    if (i < {n * items}) {{ {s} }} else\n" for n, s in enumerate(first, 1))
            return f"fn {signature} {{\n{''.join(tests)}    {{ {last} }}\n}}"

        get = function(
            f"get_{self.name}(i: i32) -> {self._item}", lambda i, n: f"return {self._get(i, n)};"
        )
        put = function(
            f"put_{self.name}(i: i32, item: {self._item})", lambda i, n: self._put(i, "item", n)
        )
        return [get, put] if self.written else [get]


def can_vectorise(dtype: DType) -> bool:
    """Whether WGSL has a type for four elements of `dtype`."""
    return dtype != int64


# WGSL's own conversions may flush small float16s to zero, and promise nothing for infinity and NaN.
define("""
    // The float16 in the low half of a word.
    fn f32_from_f16(word: u32) -> f32 {
        let size = word & 0x7fffu;
        let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
        let subnormal = bitcast<u32>(f32(i32(size)) * 0x1p-24f);
        return bitcast<f32>(select(normal, subnormal, size < 0x400u) + ((word >> 15u) << 31u));
    }

    // The 16 bits of a value that a float16 can hold.
    fn f16_bits(x: f32) -> u32 {
        let size = magnitude_bits(x);
        let normal = select(min((size >> 13u) - 0x1c000u, 0x7c00u), 0x7e00u, is_nan(x));
        let subnormal = (size - (size & 0x7f800000u) + 0x800000u) >> min(126u - (size >> 23u), 31u);
        return select(normal, subnormal, size < 0x38800000u) + select(0u, 0x8000u, sign_bit(x));
    }

    fn unpack_f16(words: vec2<u32>) -> vec4<f32> {
        let first = vec2(f32_from_f16(words.x), f32_from_f16(words.x >> 16u));
        return vec4(first, f32_from_f16(words.y), f32_from_f16(words.y >> 16u));
    }

    fn pack_f16(x: vec4<f32>) -> vec2<u32> {
        let high = vec2(f16_bits(x.y), f16_bits(x.w)) << vec2(16u);
        return vec2(f16_bits(x.x), f16_bits(x.z)) + high;
    }

    fn half_f16(word: u32, address: i32) -> f32 {
        return f32_from_f16(word >> (u32(address & 1) * 16u));
    }

    // The bits to flip in `word` so that its half at `address` holds `x`.
    fn change_f16(word: u32, address: i32, x: f32) -> u32 {
        return (word ^ (f16_bits(x) * 0x10001u)) & (0xffffu << (u32(address & 1) * 16u));
    }
""")

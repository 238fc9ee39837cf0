"""How each dtype lies in a buffer.

A bool or a uint8 takes a whole word, two float16 share one, and an int64 takes two, low first.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import Array, DType, bool_, uint8
from sdgraph.kernels.codegen.wgsl_functions import define

#: The elements that one vector access moves.
VECTOR = 4
#: A number of elements or bytes, which may be symbolic.
Count = TypeVar("Count", int, Size)


def stored_dtype(dtype: DType) -> DType:
    """The NumPy dtype with the same layout as `dtype` has on a device."""
    return np.dtype(np.uint32) if dtype in (bool_, uint8) else dtype


def stored_bytes(count: Count, dtype: DType) -> Count:
    """The bytes that `count` elements take, in whole words."""
    return (count * stored_dtype(dtype).itemsize + 3) // 4 * 4


def to_stored(array: Array) -> Array:
    """The bytes that hold `array` on a device."""
    flat = np.ascontiguousarray(array, stored_dtype(array.dtype)).reshape(-1).view(np.uint8)
    return np.pad(flat, (0, 2)) if flat.size % 4 else flat


def from_stored(data: memoryview, shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array with the elements that a device holds as `data`."""
    return np.frombuffer(data, stored_dtype(dtype), math.prod(shape)).astype(dtype).reshape(shape)


@dataclass(frozen=True)
class Segments:
    """How a buffer over the binding limit is split: `count` ranges of at most `nbytes` each."""

    count: int = 1
    nbytes: int = 0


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

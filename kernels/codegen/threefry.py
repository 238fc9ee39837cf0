"""Threefry-2x32 with 20 rounds, in WGSL and in NumPy. The two give the same bits.

It is the counter-based generator of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as
easy as 1, 2, 3" (2011): a keyed permutation of 64-bit counters that needs no multiplication, which
WGSL has only for 32 bits. Keys, counters and results are int64s, with the first word low.
"""

from collections.abc import Iterator

import numpy as np

from sdgraph.base.dtypes import Array
from sdgraph.kernels.codegen.wgsl_functions import define

PARITY = 0x1BD11BDA
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
#: The key is added again after every four rounds.
INJECTIONS = range(1, 6)


def threefry(key: Array, counter: Array) -> Array:
    """The random bits of each counter under its key. The two broadcast."""
    key_low, key_high = _words(key)
    keys = (key_low, key_high, key_low ^ key_high ^ np.uint32(PARITY))
    low, high = _words(counter)
    low, high = low + keys[0], high + keys[1]
    for n in INJECTIONS:
        for bits in ROTATIONS[(n - 1) % 2]:
            low += high
            high = (high << bits | high >> (32 - bits)) ^ low
        low += keys[n % 3]
        high += keys[(n + 1) % 3] + np.uint32(n)
    joined: Array = high.astype(np.int64) << 32 | low
    return joined.reshape(np.broadcast_shapes(key.shape, counter.shape))


def _words(x: Array) -> tuple[Array, Array]:
    x = np.atleast_1d(x)  # arrays wrap in silence, where scalars warn
    return x.astype(np.uint32), (x >> 32).astype(np.uint32)


def _unrolled_rounds() -> Iterator[str]:
    for n in INJECTIONS:
        for bits in ROTATIONS[(n - 1) % 2]:
            yield f"x = threefry_round(x, {bits}u);"
        yield f"x += vec2(keys[{n % 3}], keys[{(n + 1) % 3}] + {n}u);"


_ROUNDS = "\n        ".join(_unrolled_rounds())

define(f"""
    fn threefry_round(x: vec2<u32>, bits: u32) -> vec2<u32> {{
        let sum = x.x + x.y;
        return vec2(sum, ((x.y << bits) | (x.y >> (32u - bits))) ^ sum);
    }}

    fn threefry(key: vec2<u32>, counter: vec2<u32>) -> vec2<u32> {{
        let keys = vec3(key, key.x ^ key.y ^ {PARITY:#x}u);
        var x = counter + key;
        {_ROUNDS}
        return x;
    }}
""")

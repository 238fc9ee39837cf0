"""Safetensors files, read and written one tensor at a time, with no second copy of the data."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from sdgraph.base.dtypes import Array
from sdgraph.base.errors import FormatError, LimitError
from sdgraph.serialization.limits import MAX_HEADER_BYTES, UnsupportedFileError
from sdgraph.serialization.paths import PathLike, refuse_lfs_pointer, replacing

_NUMPY_DTYPES = {"BOOL", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"}


def is_tensor_name(name: str) -> bool:
    """Whether safetensors can store a tensor under `name`."""
    return name != "__metadata__" and not re.search("[\ud800-\udfff]", name)


def widen_bfloat16(words: Array) -> Array:
    """The float32s whose upper halves these 16-bit words are."""
    widened = words.astype(np.uint32)
    widened <<= 16
    return widened.view(np.float32)


def write_tensors(
    path: PathLike, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> None:
    """Replace `path` with a safetensors file."""
    # The library copies bytes from an array's address, whatever its strides.
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    with replacing(path) as temporary:
        try:
            save_file(dense, temporary, metadata)
        except SafetensorError as error:
            if found := re.search(r"([^:]*) \(os error (\d+)\)", str(error)):
                number = int(found[2])  # on Windows it is the system's, and gives the errno
                raise OSError(number, found[1].strip(), None, number) from None
            raise LimitError(
                f"cannot write {path}: {error}; the graph and the tensors' names may take up to "
                f"{MAX_HEADER_BYTES:,} bytes"
            ) from None


class TensorFile:
    """An open safetensors file, whose header is known to account for exactly its bytes."""

    def __init__(self, handle: Any, path: Path) -> None:
        self._handle, self._path = handle, path
        self.names: list[str] = handle.keys()
        self.metadata: dict[str, str] = handle.metadata() or {}

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape, without reading it."""
        return tuple(self._handle.get_slice(name).get_shape())

    def read(self, name: str) -> Array:
        """A tensor, as a new array. bfloat16 becomes float32, which holds it exactly."""
        dtype = self._handle.get_slice(name).get_dtype()
        if dtype != "BF16" and dtype not in _NUMPY_DTYPES:
            raise UnsupportedFileError(f"{name!r} has the dtype {dtype}; save it as float32")
        try:
            array: Array = (
                self._bfloat16(name) if dtype == "BF16" else self._handle.get_tensor(name)
            )
        except (SafetensorError, ValueError, OverflowError) as error:
            raise FormatError(f"the tensor {name!r} is damaged: {error}") from None
        return array

    def _bfloat16(self, name: str) -> Array:
        # NumPy has no such dtype, so the library cannot return it.
        data_start, header = self._header
        start, end = header[name]["data_offsets"]
        words = np.fromfile(self._path, "<u2", (end - start) // 2, offset=data_start + start)
        return widen_bfloat16(words).reshape(self.shape(name))

    @cached_property
    def _header(self) -> tuple[int, Any]:
        with self._path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return 8 + length, json.loads(file.read(length))


@contextmanager
def open_tensors(path: Path) -> Iterator[TensorFile]:
    """Open a safetensors file."""
    refuse_lfs_pointer(path)  # also raises the usual errors, where the library's have no errno
    try:
        handle = safe_open(path, "numpy", backend="pread")  # the default holds two copies
    except SafetensorError as error:
        raise FormatError(f"it is cut short, damaged or of another format ({error})") from None
    with handle:
        yield TensorFile(handle, path)

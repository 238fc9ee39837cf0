"""Encodes one submission, and reads results back from it. The device must be held throughout."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from sdgraph.base.dtypes import Array, DType
from sdgraph.base.errors import DeviceError, Error
from sdgraph.kernels.storage import from_stored, stored_bytes
from sdgraph.runtime.gpu import Binding, Gpu, Handle, Pipeline


class Stored(NamedTuple):
    """An array at the start of a buffer."""

    buffer: Handle
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        """The bytes that it takes on the device."""
        return stored_bytes(math.prod(self.shape), self.dtype)


class Watched(Protocol):
    """A word that tells of a failed check. While it is `unread`, it comes back with the results."""

    word: Stored
    unread: bool

    def settle(self, number: int) -> Error | None:
        """The error for what the word was found to hold, if any."""


class Commands:
    """Dispatches and copies that reach the device together, or not at all."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._open_encoder: Any = None
        self._pass: Any = None
        self._pipeline: Pipeline | None = None
        self._finished: list[Any] = []
        self._dispatches = self._work = 0
        self._on_submit: list[Callable[[], None]] = []

    def dispatch(
        self, pipeline: Pipeline, group: Handle, grid: tuple[int, int, int] | Binding, work: int = 0
    ) -> None:
        """Run a shader on a grid of workgroups, or on the grid that a buffer will hold."""
        if self._work and self._work + work > self.gpu.work_per_submission:
            self._finish_encoder()
        if self._pass is None:
            self._pass, self._pipeline = self._encoder.begin_compute_pass(), None
        if pipeline is not self._pipeline:
            self._pass.set_pipeline(pipeline.compiled.raw)
            self._pipeline = pipeline
        self._pass.set_bind_group(0, group.raw)
        if isinstance(grid, Binding):
            self._pass.dispatch_workgroups_indirect(grid.buffer.raw, grid.offset)
        else:
            self._pass.dispatch_workgroups(*grid)
        self._dispatches += 1
        self._work += work

    def barrier(self) -> None:
        """End the compute pass, which is the one boundary that WebGPU lets a caller place."""
        if self._pass is not None:
            self._pass.end()
            self._pass = None

    def timed_pass(self, queries: Any, first: int) -> None:
        """Start a pass that leaves the times of its start and end in two queries."""
        self.barrier()
        writes = {"beginning_of_pass_write_index": first, "end_of_pass_write_index": first + 1}
        self._pass = self._encoder.begin_compute_pass(
            timestamp_writes={"query_set": queries, **writes}
        )
        self._pipeline = None

    def resolve(self, queries: Any, target: Handle) -> None:
        """Copy the results of all queries to a buffer."""
        self.barrier()
        self._encoder.resolve_query_set(queries, 0, queries.count, target.raw, 0)

    def copy(self, source: Handle, target: Handle, nbytes: int) -> None:
        """Copy the start of one buffer to the start of another."""
        self._copy(source, target.raw, 0, nbytes)

    def on_submit(self, action: Callable[[], None]) -> None:
        """Have `action` called as the commands are submitted, before any wait."""
        self._on_submit.append(action)

    def submit(self, wanted: Sequence[Stored] = (), watch: Iterable[Watched] = ()) -> list[Array]:
        """Submit. If anything is `wanted` or an unread word is watched, wait and read it back.

        A failed check raises its error. More commands may follow.
        """
        watched = [each for each in watch if each.unread]
        arrays = [*wanted, *(each.word for each in watched)]
        offsets = [0]
        for array in arrays:
            offsets.append(offsets[-1] + -(-array.nbytes // 8) * 8)
        staging = self.gpu.staging(offsets[-1]) if offsets[-1] else None
        for array, offset in zip(arrays, offsets, strict=False):
            self._copy(array.buffer, staging, offset, array.nbytes)
        self._finish_encoder()
        self._send()

        results = self._read(staging, arrays, offsets)
        words = zip(watched, results[len(wanted) :], strict=True)
        if failed := [error for each, word in words if (error := each.settle(int(word)))]:
            raise failed[0]
        return results[: len(wanted)]

    @property
    def _encoder(self) -> Any:
        self._open_encoder = self._open_encoder or self.gpu.raw.create_command_encoder()
        return self._open_encoder

    def _copy(self, source: Handle, target: Any, offset: int, nbytes: int) -> None:
        if nbytes:
            self.barrier()
            self._encoder.copy_buffer_to_buffer(source.raw, 0, target, offset, nbytes)

    def _finish_encoder(self) -> None:
        self.barrier()
        self._finished.append(self._encoder.finish())
        self._open_encoder, self._work = None, 0

    def _send(self) -> None:
        # The actions come first: after Ctrl-C, a value that is thought to be on the device but was
        # not updated is still right, while a host copy that is thought to be current is not.
        for action in self._on_submit:
            action()
        self.gpu.counters.update(submits=len(self._finished), dispatches=self._dispatches)
        self._on_submit, self._dispatches = [], 0
        while self._finished:  # submitting one twice would abort the process
            self.gpu.raw.queue.submit([self._finished.pop(0)])

    def _read(self, staging: Any, arrays: Sequence[Stored], offsets: Sequence[int]) -> list[Array]:
        if staging is None:
            return [from_stored(memoryview(b""), array.shape, array.dtype) for array in arrays]
        try:
            # Plain "READ" would first make an empty submission, and ours has just been made.
            staging.map_sync("READ_NOSYNC", 0, offsets[-1])
        except BaseException as error:
            self.gpu.forget_staging()  # it may still become mapped, and could then not be used
            if type(error) is RuntimeError:  # how wgpu reports a device lost during the wait
                raise DeviceError(f"{self.gpu.name} gave no results: {error}") from error
            raise
        try:
            data = staging.read_mapped(0, offsets[-1], copy=False)
            self.gpu.counters["bytes_downloaded"] += sum(array.nbytes for array in arrays)
            pairs = zip(arrays, offsets, strict=False)
            return [from_stored(data[offset:], array.shape, array.dtype) for array, offset in pairs]
        finally:
            staging.unmap()


def download(gpu: Gpu, array: Stored, watch: Iterable[Watched] = ()) -> Array:
    """Wait for the device, and read one array."""
    with gpu.locked():
        return Commands(gpu).submit([array], watch)[0]

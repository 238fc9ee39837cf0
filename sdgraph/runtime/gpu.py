"""An open wgpu device: its lock, its memory, its pipelines and its counters.

Every call to wgpu is made inside `locked()`, and that includes freeing. On OpenGL, freeing an
object in one thread during another's submission aborts the process, so finalisers only hand their
objects to `release`.
"""

from __future__ import annotations

import atexit
import os
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sdgraph.base.dtypes import Array
from sdgraph.base.errors import DeviceError, LimitError
from sdgraph.base.tables import format_bytes
from sdgraph.runtime.adapters import adapter_name, check_process, lock_for

Access = Literal["read-only-storage", "storage", "uniform"]

#: WebGPU's default alignment for the offset of a binding.
ALIGNMENT = 256

_USAGES = {
    "storage": "STORAGE|COPY_SRC|COPY_DST|INDIRECT",
    "uniform": "UNIFORM|COPY_DST",
    "queries": "QUERY_RESOLVE|COPY_SRC",
    "staging": "MAP_READ|COPY_DST",
}
_KEPT_PIPELINES = 2048
#: Desktop drivers reset a GPU that is busy with one submission for about two seconds. This many
#: operations take a slow integrated GPU about one.
_WORK_PER_SUBMISSION = 2e11


@dataclass(frozen=True)
class Stats:
    """A snapshot of a device's counters. All but `live_bytes` only ever grow."""

    submits: int = 0
    dispatches: int = 0
    pipelines: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    live_bytes: int = 0


class Handle:
    """Owns one wgpu object, and frees it under the device's lock."""

    def __init__(self, gpu: Gpu, raw: Any, nbytes: int = 0) -> None:
        self.raw, self.nbytes = raw, nbytes
        weakref.finalize(self, gpu.release, [raw], nbytes).atexit = False


class Pipeline(NamedTuple):
    """A compiled shader, and the layout of its bindings."""

    compiled: Handle
    layout: Any


class Binding(NamedTuple):
    """A range of a buffer."""

    buffer: Handle
    nbytes: int
    offset: int = 0


class Gpu:
    """What the runtime keeps for a `wgpu.GPUDevice`."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.name = adapter_name(raw.adapter)
        self.counters: Counter[str] = Counter()
        self.memory_budget = _default_budget()
        software = raw.adapter.info["adapter_type"] == "CPU"
        self.work_per_submission = float("inf") if software else _WORK_PER_SUBMISSION
        self._lock = lock_for(raw.adapter)
        self._released: deque[tuple[list[Any], int]] = deque()
        self._pipelines: dict[tuple[str, tuple[Access, ...]], Pipeline] = {}
        self._layouts: dict[tuple[Access, ...], tuple[Any, Any]] = {}
        self._staging: Handle | None = None
        atexit.register(self._finish_work)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the device, and turn what the driver reports into `DeviceError`."""
        import wgpu

        check_process()
        with self._lock:
            try:
                yield
            except wgpu.GPUError as error:
                raise DeviceError(f"{self.name} reported: {error}") from error
            finally:
                while self._released:
                    self.counters["live_bytes"] -= self._released.popleft()[1]

    def release(self, objects: list[Any], nbytes: int) -> None:
        """Take over wgpu objects from any thread. They are freed when the device is next held."""
        self._released.append((objects, nbytes))

    @property
    def stats(self) -> Stats:
        """The counters as they are now."""
        with self.locked():
            pass  # settles what has been released
        return Stats(**self.counters)

    def reserve(self, nbytes: int, what: str) -> None:
        """Raise `LimitError` unless `nbytes` more fit in the budget.

        Drivers that run out of memory may crash, or return zeros, so they are not left to say.
        """
        if self.counters["live_bytes"] + nbytes <= self.memory_budget:
            return
        live = self.stats.live_bytes
        if live + nbytes > self.memory_budget:
            raise LimitError(
                f"{what} needs {format_bytes(nbytes)} ({nbytes} bytes) besides the "
                f"{format_bytes(live)} in use, but the memory budget of {self.name} is "
                f"{format_bytes(self.memory_budget)} ({self.memory_budget} bytes); use a smaller "
                "batch, or raise device.memory_budget"
            )

    def allocate(self, nbytes: int, usage: str = "storage") -> Handle:
        """A buffer of zeros, of at least `nbytes`."""
        nbytes = max(-(-nbytes // 16) * 16, 16)
        largest = self.raw.limits["max-buffer-size"]
        if nbytes > largest:
            raise LimitError(
                f"an array of {format_bytes(nbytes)} is larger than the largest buffer of "
                f"{self.name}, {format_bytes(largest)}"
            )
        counted = 0 if usage == "staging" else nbytes  # staging memory is the host's
        self.reserve(counted, "an array")
        self.counters["live_bytes"] += counted
        return Handle(self, self.raw.create_buffer(size=nbytes, usage=_USAGES[usage]), counted)

    def staging(self, nbytes: int) -> Any:
        """A buffer that the host can map. It is kept, unless it is far larger than is asked for."""
        kept = self._staging
        if kept is None or not nbytes <= kept.raw.size <= max(16 * nbytes, 1 << 26):
            kept = self._staging = self.allocate(nbytes, "staging")
        return kept.raw

    def forget_staging(self) -> None:
        """Use a new staging buffer from now on."""
        self._staging = None

    def write(self, buffer: Handle, data: Array) -> None:
        """Upload bytes. They take effect before the whole of the next submission."""
        if data.size:
            self.raw.queue.write_buffer(buffer.raw, 0, data)
            self.counters["bytes_uploaded"] += data.nbytes

    def pipeline(self, source: str, accesses: tuple[Access, ...], name: str) -> Pipeline:
        """The pipeline for a shader's text, compiled once. `name` is for the error message."""
        import wgpu

        key = (source, accesses)
        if key not in self._pipelines:
            group_layout, layout = self._layout(accesses)
            try:
                module = self.raw.create_shader_module(code=source)
                stage = {"module": module, "entry_point": "main"}
                compiled = self.raw.create_compute_pipeline(layout=layout, compute=stage)
            except wgpu.GPUError as error:
                raise DeviceError(f"the shader of {name} does not compile: {error}") from None
            if len(self._pipelines) >= _KEPT_PIPELINES:
                del self._pipelines[next(iter(self._pipelines))]
            self._pipelines[key] = Pipeline(Handle(self, compiled), group_layout)
            self.counters["pipelines"] += 1
        return self._pipelines[key]

    def bind(self, pipeline: Pipeline, bindings: Sequence[Binding]) -> Handle:
        """A bind group. The caller keeps the buffers alive."""
        entries = [
            {"binding": n, "resource": {"buffer": buffer.raw, "offset": offset, "size": nbytes}}
            for n, (buffer, nbytes, offset) in enumerate(bindings)
        ]
        return Handle(self, self.raw.create_bind_group(layout=pipeline.layout, entries=entries))

    def timestamp_period(self) -> float:
        """The seconds in one tick of a timestamp, which wgpu's Python interface does not give."""
        from wgpu.backends.wgpu_native._ffi import lib

        return float(lib.wgpuQueueGetTimestampPeriod(self.raw.queue._internal)) * 1e-9

    def _finish_work(self) -> None:
        """Wait for all that was submitted. Mesa crashes if the process exits under its threads."""
        with suppress(Exception), self.locked():  # a forked, lost or destroyed device cannot wait
            self.raw.queue.on_submitted_work_done_sync()

    def _layout(self, accesses: tuple[Access, ...]) -> tuple[Any, Any]:
        # Spelled out, because an automatic layout drops the bindings that a shader never uses.
        if accesses not in self._layouts:
            entries = [
                {"binding": n, "visibility": "COMPUTE", "buffer": {"type": access}}
                for n, access in enumerate(accesses)
            ]
            group = self.raw.create_bind_group_layout(entries=entries)
            layout = self.raw.create_pipeline_layout(bind_group_layouts=[group])
            self._layouts[accesses] = group, layout
        return self._layouts[accesses]


def _default_budget() -> int:
    """Three quarters of the host's memory. WebGPU does not tell how much a device has."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4
    except (AttributeError, ValueError):
        return 16 << 30

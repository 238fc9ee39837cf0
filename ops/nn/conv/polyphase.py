"""Polyphase decomposition: a strided transposed convolution as several with stride 1.

With stride `s`, padded pixel `q * s + r` is reached only by the taps `j * s + r`, from position
`q - j`. So each phase `r` is a transposed convolution with stride 1 and a kernel `s` times shorter,
and no product is spent on the taps that cannot reach it. Everything here is a view.
"""

from sdgraph.base.dims import Size, ceil_divide, is_nonnegative
from sdgraph.base.shapes import Shape
from sdgraph.graph.variable import Variable
from sdgraph.ops.layout.slicing import Slice, SliceConfig, Spread, SpreadConfig
from sdgraph.ops.layout.views import broadcast_to, expand_dims, permute_dims, reshape
from sdgraph.ops.nn.conv.im2col import Window


class Phases:
    """The phases of a window. An axis whose windows leave gaps keeps its stride, and has one phase.

    Attributes:
        counts: the number of phases along each axis.
        window: the window of each phase.
    """

    def __init__(self, whole: Window) -> None:
        self.whole, self.rank = whole, len(whole.kernel)
        self.counts = tuple(
            stride if dilation == 1 and is_nonnegative(taps - stride) else 1
            for taps, stride, dilation in zip(
                whole.kernel, whole.strides, whole.dilations, strict=True
            )
        )
        axes = list(enumerate(self.counts))
        #: The pixels of the interleaved phases that lie in the padding, before the image.
        self.skipped = tuple(whole.pads[n][0] % count for n, count in axes)
        self.window = whole._replace(
            kernel=tuple(ceil_divide(whole.kernel[n], count) for n, count in axes),
            strides=tuple(whole.strides[n] // count for n, count in axes),
            pads=tuple((whole.pads[n][0] // count, 0) for n, count in axes),
            pixels=tuple(ceil_divide(whole.pixels[n] + self.skipped[n], c) for n, c in axes),
        )

    @property
    def are_alike(self) -> bool:
        """Whether the kernel divides evenly, so that every phase has all of its taps."""
        return tuple(self._times_counts(self.window.kernel)) == self.whole.kernel

    def split_taps(self, x: Variable, axis: int) -> Variable:
        """Takes the whole kernel's axes, at `axis`, to `(*taps, *counts)`, with 0 past its end."""
        before, after = x.shape[:axis], x.shape[axis + self.rank :]
        shape = (*before, *self._times_counts(self.window.kernel), *after)
        if shape != x.shape:
            x = Spread(SpreadConfig((0,) * x.ndim, (1,) * x.ndim, shape)).single(x)
        pairs = [
            size for pair in zip(self.window.kernel, self.counts, strict=True) for size in pair
        ]
        stop = axis + 2 * self.rank
        order = (*range(axis), *range(axis, stop, 2), *range(axis + 1, stop, 2))
        x = reshape(x, (*before, *pairs, *after))
        return permute_dims(x, (*order, *range(stop, x.ndim)))

    def spread(self, outputs: Variable) -> Variable:
        """`Window.spread` for every phase: `(batch, *pixels, *taps, *counts, channels)`."""
        spread = self.window.spread(outputs)
        before, channels = spread.shape[: self.rank + 1], spread.shape[-1]
        repeated = broadcast_to(
            expand_dims(spread, range(-self.rank - 1, -1)),
            (*spread.shape[:-1], *self.counts, channels),
        )
        # Through the whole kernel and back, so that a tap past its end sees 0 and never a NaN.
        shape = (*before, *self.whole.kernel, channels)
        return self.split_taps(self._join(repeated, (0,) * self.rank, shape), self.rank + 1)

    def interleave(self, phases: Variable) -> Variable:
        """The image whose phases are `(batch, *pixels, *counts, channels)`."""
        shape = (phases.shape[0], *self.whole.pixels, phases.shape[-1])
        return self._join(phases, self.skipped, shape)

    def _join(self, x: Variable, starts: Shape, shape: Shape) -> Variable:
        """Takes `(..., *sizes, *counts, channels)` to the part from `starts` that has `shape`."""
        axis = x.ndim - 2 * self.rank - 1
        pairs = [axis + n + half for n in range(self.rank) for half in (0, self.rank)]
        joined = (*x.shape[:axis], *self._times_counts(x.shape[axis:]), x.shape[-1])
        x = reshape(permute_dims(x, (*range(axis), *pairs, -1)), joined)
        if joined == shape:
            return x
        return Slice(SliceConfig((*[0] * axis, *starts, 0), (1,) * x.ndim, shape)).single(x)

    def _times_counts(self, sizes: Shape) -> list[Size]:
        return [size * count for size, count in zip(sizes, self.counts, strict=False)]

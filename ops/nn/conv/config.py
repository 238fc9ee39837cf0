"""The configs of the convolutions, and their exchange with ND4J."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sdgraph.base.dims import Size
from sdgraph.base.errors import ConfigError
from sdgraph.base.shapes import Shape, as_shape, require_at_least, require_rank
from sdgraph.ops.nn.conv.im2col import Window, place_window
from sdgraph.ops.nn.window_config import (
    FORMATS_1D,
    FORMATS_3D,
    PaddingLike,
    PerAxis,
    WindowConfig,
    WindowOptions,
)

_I_ARGS = "[kH, kW, sH, sW, pH, pW, dH, dW, same, format]"


class ConvOptions(WindowOptions, total=False):
    """The fields of `ConvConfig` as keywords, but for `kernel`, which a layer takes by position."""

    stride: int | Sequence[int]
    groups: int


class ConvKeywords(ConvOptions, total=False):
    """The fields of `ConvConfig` as keywords."""

    kernel: int | Sequence[int] | None


class ConvTransposeOptions(ConvOptions, total=False):
    """The fields of `ConvTransposeConfig` as keywords, but for `kernel`."""

    output_padding: int | Sequence[int]


class ConvTransposeKeywords(ConvTransposeOptions, ConvKeywords):
    """The fields of `ConvTransposeConfig` as keywords."""


@dataclass(frozen=True)
class ConvConfig(WindowConfig):
    """The settings of a convolution over any number of spatial axes."""

    kernel: PerAxis | None = None
    stride: PerAxis = 1
    padding: PaddingLike = "valid"
    dilation: PerAxis = 1
    groups: int = 1
    data_format: str = "NHWC"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("groups", self.groups > 0, "positive")

    def output_size(self, *sizes: Size) -> Shape:
        """The spatial sizes of the output, for those of the input."""
        require_rank(as_shape(sizes), self.rank(), "the spatial sizes")
        known = self.kernel is not None or self.padding == "same"
        self.require("kernel", known, "set, to work out an output size")
        return self.output_of(self.place(as_shape(sizes), self.per_axis(self.kernel or 1)))

    def place(self, sizes: Shape, kernel: Shape) -> Window:
        """The window of a kernel, for an input of these spatial sizes."""
        strides, dilations = self.per_axis(self.stride), self.per_axis(self.dilation)
        return place_window(sizes, kernel, strides, dilations, self.fields()["padding"])

    def output_of(self, window: Window) -> Shape:
        """The sizes of that side of the window which is the output."""
        return window.positions


@dataclass(frozen=True)
class Conv2DConfig(ConvConfig):
    """The settings of a 2-D convolution. An int stands for both axes.

    Attributes:
        kernel: None to read it from the weights, with which it must otherwise agree.
        padding: `"valid"`, `"same"`, an int, `(h, w)` or `((top, bottom), (left, right))`.
        data_format: `"NHWC"` or `"NCHW"`.
    """

    def i_args(self) -> list[int]:
        """ND4J's integer arguments: `[kH, kW, sH, sW, pH, pW, dH, dW, same, format]`.

        An unset kernel is -1. The format is 0 for NCHW and 1 for NHWC.
        """
        pads = ((0, 0),) * 2 if isinstance(self.padding, str) else self.per_axis(self.padding)
        even = all(before == after for before, after in pads)
        self.require("padding", even, "equal on both sides of each axis, for i_args")
        self.require("groups", self.groups == 1, "1, for i_args")
        return [
            *self.per_axis(self.kernel or -1),
            *self.per_axis(self.stride),
            *(before for before, _ in pads),
            *self.per_axis(self.dilation),
            int(self.padding == "same"),
            int(not self.channels_first),
        ]

    @classmethod
    def from_i_args(cls, i_args: Sequence[int]) -> Self:
        """The inverse of `i_args`. Where `same` is 1, the two pads are ignored."""
        numbers = np.array(i_args, dtype=object)
        if numbers.shape != (10,) or not all(isinstance(n, int | np.integer) for n in numbers):
            raise ConfigError(f"i_args must be the 10 ints {_I_ARGS}, got {i_args!r:.200}")
        kernel, stride, pads, dilation, (same, last) = numbers.reshape(5, 2).tolist()
        for name, flag in (("same", same), ("format", last)):
            if flag not in (0, 1):
                raise ConfigError(f"in the i_args {_I_ARGS}, {name} must be 0 or 1, got {flag}")
        return cls(
            kernel=None if kernel == [-1, -1] else kernel,
            stride=stride,
            padding="same" if same else pads,
            dilation=dilation,
            data_format="NHWC" if last else "NCHW",
        )


@dataclass(frozen=True)
class Conv1DConfig(ConvConfig):
    """`Conv2DConfig` for one axis, in `"NWC"` or `"NCW"`. `padding` may be `(left, right)`."""

    formats = FORMATS_1D
    data_format: str = "NWC"


@dataclass(frozen=True)
class Conv3DConfig(ConvConfig):
    """`Conv2DConfig` for three spatial axes, in `"NDHWC"` or `"NCDHW"`."""

    formats = FORMATS_3D
    data_format: str = "NDHWC"


@dataclass(frozen=True)
class ConvTransposeConfig(ConvConfig):
    """The settings of a transposed convolution over any number of spatial axes."""

    output_padding: PerAxis = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        extras, rank = self.per_axis(self.output_padding), self.rank()
        limits = tuple(map(max, self.per_axis(self.stride), self.per_axis(self.dilation)))
        valid = len(extras) == rank and all(0 <= extras[n] < limits[n] for n in range(rank))
        needed = f"a size, or {rank} of them, less than the stride or the dilation {limits}"
        self.require("output_padding", valid, needed)
        self.require(
            "output_padding", self.padding != "same" or not any(extras), "0 with padding='same'"
        )
        self._set("output_padding", extras)

    def place(self, sizes: Shape, kernel: Shape) -> Window:
        """The window of the convolution that this one transposes, whose positions are `sizes`."""
        strides, dilations = self.per_axis(self.stride), self.per_axis(self.dilation)
        for size in sizes:
            require_at_least(size, 1, f"the image {sizes} must not be empty")
        if self.padding == "same":
            pixels = tuple(size * stride for size, stride in zip(sizes, strides, strict=True))
            return super().place(pixels, kernel)._replace(positions=sizes)
        pads = ((0, 0),) * self.rank() if self.padding == "valid" else self.per_axis(self.padding)
        axes = zip(
            sizes, strides, kernel, dilations, pads, self.per_axis(self.output_padding), strict=True
        )
        pixels = tuple(
            (size - 1) * stride + (taps - 1) * dilation + 1 - sum(pair) + extra
            for size, stride, taps, dilation, pair, extra in axes
        )
        for size in pixels:
            message = f"padding={self.padding!r} must leave an output, from the image {sizes}"
            require_at_least(size, 1, message)
        return Window(kernel, strides, dilations, pads, pixels, sizes)

    def output_of(self, window: Window) -> Shape:
        return window.pixels


@dataclass(frozen=True)
class ConvTranspose2DConfig(ConvTransposeConfig):
    """The fields of `Conv2DConfig`, for the convolution that is transposed, and one more.

    `padding` is cut from the output. With `"same"`, the output is `stride` times the input.

    Attributes:
        output_padding: rows and columns to add at the bottom and the right. A strided convolution
            takes several sizes to one, and this says which of them to go back to.
    """


@dataclass(frozen=True)
class ConvTranspose1DConfig(ConvTransposeConfig):
    """`ConvTranspose2DConfig` for one spatial axis, in `"NWC"` or `"NCW"`."""

    formats = FORMATS_1D
    data_format: str = "NWC"


@dataclass(frozen=True)
class ConvTranspose3DConfig(ConvTransposeConfig):
    """`ConvTranspose2DConfig` for three spatial axes, in `"NDHWC"` or `"NCDHW"`."""

    formats = FORMATS_3D
    data_format: str = "NDHWC"

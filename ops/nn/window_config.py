"""What the configs of convolution and pooling share: per-axis fields, padding and data format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

from sdgraph.base.shapes import Shape, require_rank
from sdgraph.graph.config import Config
from sdgraph.graph.variable import Variable
from sdgraph.ops.layout.views import moveaxis

PerAxis = int | tuple[int, ...]
PaddingLike = str | int | tuple[int | tuple[int, int], ...]

FORMATS_1D, FORMATS_3D = ("NWC", "NCW"), ("NDHWC", "NCDHW")
#: A shader adds several of a window's sizes together, in 32 bits.
_LIMIT = 1 << 28


class WindowOptions(TypedDict, total=False):
    """The keywords that convolutions and pools share, for type checkers."""

    padding: str | int | Sequence[int | Sequence[int]]
    dilation: int | Sequence[int]
    data_format: str


@dataclass(frozen=True)
class ImageConfig(Config):
    """A base for configs with the field `data_format`."""

    #: The data formats: channels last, then channels first.
    formats: ClassVar[tuple[str, str]] = ("NHWC", "NCHW")

    def __post_init__(self) -> None:
        super().__post_init__()
        known = self.fields()["data_format"] in self.formats
        self.require("data_format", known, " or ".join(self.formats))

    @classmethod
    def rank(cls) -> int:
        """The number of spatial axes."""
        return len(cls.formats[0]) - 2

    def per_axis(self, value: Any) -> tuple[Any, ...]:
        """A field's value for each spatial axis."""
        return value if isinstance(value, tuple) else (value,) * self.rank()

    @property
    def channels_first(self) -> bool:
        """Whether the channels come before the spatial axes."""
        return bool(self.fields()["data_format"] == self.formats[1])

    def shape_channels_last(self, shape: Shape, what: str = "the input") -> Shape:
        """The shape of an image in this format, in the order with channels last."""
        require_rank(shape, self.rank() + 2, f"{what}, in {self.fields()['data_format']},")
        return (shape[0], *shape[2:], shape[1]) if self.channels_first else shape

    def shape_in_format(self, shape: Shape) -> Shape:
        """The inverse of `shape_channels_last`."""
        return (shape[0], shape[-1], *shape[1:-1]) if self.channels_first else shape

    def channels_last(self, image: Variable) -> Variable:
        """A view of an image in this format, with channels last."""
        self.shape_channels_last(image.shape)
        return moveaxis(image, 1, -1) if self.channels_first else image

    def in_format(self, image: Variable) -> Variable:
        """The inverse of `channels_last`."""
        return moveaxis(image, -1, 1) if self.channels_first else image


@dataclass(frozen=True)
class WindowConfig(ImageConfig):
    """A base for configs with the fields `kernel`, `stride`, `padding`, `dilation`, `data_format`.

    An int stands for every axis. Construction puts each field in one form, so equal windows make
    equal configs: a tuple for each axis, and padding as `"valid"`, `"same"` or pairs.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        fields, rank = self.fields(), self.rank()
        for name in ("kernel", "stride", "dilation"):
            if fields[name] is not None:
                sizes = self.per_axis(fields[name])
                valid = len(sizes) == rank and min(sizes) > 0
                self.require(name, valid, f"a positive int, or {rank} of them")
                self.require(name, max(sizes) < _LIMIT, f"less than {_LIMIT}")
                self._set(name, sizes)
        if fields["padding"] not in ("valid", "same"):
            given = () if isinstance(fields["padding"], str) else fields["padding"]
            if rank == 1 and isinstance(given, tuple) and list(map(type, given)) == [int, int]:
                given = (given,)  # one axis's (left, right)
            pairs = tuple((n, n) if isinstance(n, int) else n for n in self.per_axis(given))
            valid = len(pairs) == rank and min(map(min, pairs)) >= 0
            self.require("padding", valid, f"'valid', 'same', a size, or {rank} sizes or pairs")
            self.require("padding", max(map(max, pairs)) < _LIMIT, f"less than {_LIMIT}")
            self._set("padding", pairs if any(map(any, pairs)) else "valid")

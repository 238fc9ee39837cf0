"""Variables, the symbolic arrays of a graph, and the nodes that compute them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

from numpy.typing import ArrayLike, DTypeLike

from sdgraph.base.dims import Dim, Size
from sdgraph.base.dtypes import FLOATS, Array, DType, require_dtype, to_array
from sdgraph.base.errors import DTypeError, GraphError, ShapeError
from sdgraph.base.location import Location
from sdgraph.base.shapes import Requirement, Shape, size_of
from sdgraph.graph.building import CORE, on_failure
from sdgraph.graph.cell import Cell
from sdgraph.graph.initializers import Initializer

if TYPE_CHECKING:
    from sdgraph.graph.graph import Graph
    from sdgraph.graph.op import Op
    from sdgraph.graph.tape import Tape

Kind = Literal["placeholder", "parameter", "state", "constant", "computed"]
Phase = Literal["forward", "backward", "update"]
PHASES: tuple[Phase, ...] = ("forward", "backward", "update")

#: What may stand for a variable in a call: also an array, a number or a symbolic dim.
Operand: TypeAlias = "Variable | Dim | ArrayLike"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One application of an op.

    Attributes:
        phase: `"backward"` if `sd.grad` added it.
        stream: the number from which its random streams derive, or None if it draws none.
        requirements: what its op needs of the feeds' sizes.
        location: the user's line that added it.
        origin: the name of the declared op that it is, or is a piece of.
        order: greater than that of every node that it depends on.
    """

    op: Op
    inputs: tuple[Variable, ...]
    phase: Phase
    stream: int | None
    requirements: tuple[Requirement, ...]
    location: Location
    origin: str
    order: int
    outputs: tuple[Variable, ...] = field(init=False)

    def __repr__(self) -> str:
        outputs, inputs = (", ".join(v.name for v in side) for side in (self.outputs, self.inputs))
        return f"{outputs} = {self.op!r}({inputs})"


def _operator(name: str, reflected: bool = False) -> Callable[[Variable, Operand], Variable]:
    def method(self: Variable, other: Operand) -> Variable:
        if other is None or isinstance(other, str):
            return NotImplemented  # type: ignore[no-any-return]
        return call(name, other, self) if reflected else call(name, self, other)

    return method


def _method(name: str) -> Callable[..., Variable]:
    def method(self: Variable, *args: Any, **kwargs: Any) -> Variable:
        return call(name, self, *args, **kwargs)

    method.__doc__ = f"`sd.{name}` of this variable."
    return method


def call(name: str, *args: Any, **kwargs: Any) -> Variable:
    """Call one of the core array functions, which are defined in a later layer."""
    result: Variable = CORE[name](*args, **kwargs)
    return result


class Variable:
    """A symbolic array: its shape and dtype are known, and its elements only when it is run.

    It takes NumPy's operators, indexing and common methods. `==` compares elements, and the hash is
    the identity.
    """

    __slots__ = (
        *("_name", "cell", "dtype", "frozen", "graph", "initializer", "kind", "node", "shape"),
        *("tape", "_axis_roles", "__weakref__"),
    )
    __array_ufunc__ = None  # makes NumPy leave `array + variable` to us

    def __init__(self, tape: Tape, kind: Kind, shape: Shape, dtype: DType) -> None:
        self.graph: Graph = tape.graph
        self.tape = tape
        self.kind = kind
        self.shape = shape
        self.dtype = dtype
        self.node: Node | None = None
        self.cell: Cell | None = None
        self.initializer: Initializer | None = None
        self.frozen = False
        #: What each axis of a weight is for, such as `("in", "out")`, if its maker has said.
        self._axis_roles: tuple[str, ...] | None = None
        self._name = ""

    @property
    def name(self) -> str:
        """The name, which is unique in the graph."""
        return self._name

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return size_of(self.shape)

    def rename(self, name: str) -> Variable:
        """Give it `name`, under the current scope, and return it."""
        self.graph.names.rename(self, name)
        return self

    @property
    def value(self) -> Array:
        """A copy of the current value, wherever that lives. Assign to change it."""
        if self.cell is None:
            raise GraphError(f"{self} holds no value; compute it with sd.run")
        return self.cell.read().copy()

    @value.setter
    def value(self, value: ArrayLike) -> None:
        if self.cell is None or self.kind == "constant":
            raise GraphError(f"only a parameter or a state can be assigned, not {self}")
        try:
            array = to_array(value, self.dtype)
        except DTypeError as error:
            raise DTypeError(f"cannot assign to {self}: {error}") from None
        if array.shape != self.shape:
            raise ShapeError(f"cannot assign a value of shape {array.shape} to {self}")
        self.cell.write(array.copy())

    def freeze(self) -> Variable:
        """Leave `graph.parameters`, so that trainers made from now on leave it alone."""
        if self.kind not in ("parameter", "constant"):
            raise GraphError(f"only a parameter can be frozen, not {self}")
        self._become(self.kind, frozen=self.kind == "parameter")
        return self

    def unfreeze(self) -> Variable:
        """Join `graph.parameters`. A float constant becomes a parameter."""
        if self.kind not in ("parameter", "constant"):
            raise GraphError(f"only a parameter or a constant can be unfrozen, not {self}")
        require_dtype(self.dtype, FLOATS, f"the dtype of the parameter {self.name!r}")
        self._become("parameter", frozen=False)
        return self

    def _become(self, kind: Kind, frozen: bool) -> None:
        before = self.kind, self.frozen
        on_failure(lambda: self._become(*before))
        self.kind, self.frozen = kind, frozen

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r}: {self.dtype} {self.shape}>"

    def __reduce__(self) -> NoReturn:
        self.graph.__reduce__()

    def __bool__(self) -> NoReturn:
        raise GraphError(f"{self} has no truth value until it is run; use sd.cond or sd.where")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise GraphError(f"{self} is symbolic; use sd's functions on it, and sd.run for its value")

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise ShapeError(f"{self} has no static first axis; x.shape[0] gives a symbolic size")
        return self.shape[0]

    __float__ = __int__ = __array__

    def __iter__(self) -> Iterator[Variable]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise ShapeError(
                f"cannot iterate over {self}: it has no static first axis; see sd.scan"
            )
        return (self[position] for position in range(self.shape[0]))

    def __getitem__(self, key: Any) -> Variable:
        return call("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise GraphError(f"{self} cannot be changed in place; x.at[key].set(value) gives a copy")

    @property
    def at(self) -> Any:
        """`x.at[key].set(value)` and `.add(value)` give a copy with some elements changed."""
        return CORE["at"](self)

    @property
    def T(self) -> Variable:  # noqa: N802
        """The axes in reverse order."""
        return call("permute_dims", self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Variable:  # noqa: N802
        """The last two axes swapped."""
        return call("matrix_transpose", self)

    def reshape(self, *shape: Any) -> Variable:
        """`sd.reshape` of this variable; the sizes may be given one by one."""
        return call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def astype(self, dtype: DTypeLike) -> Variable:
        """`sd.astype` of this variable."""
        return call("astype", self, dtype)

    def transpose(self, *axes: Any) -> Variable:
        """`sd.transpose` of this variable: NumPy's, which takes every axis, and not PyTorch's."""
        whole = len(axes) == 1 and not isinstance(axes[0], int)
        return call("transpose", self, axes[0] if whole else axes or None)

    sum, mean, max, min = _method("sum"), _method("mean"), _method("max"), _method("min")
    prod, std, var = _method("prod"), _method("std"), _method("var")
    all, any, argmax, argmin = _method("all"), _method("any"), _method("argmax"), _method("argmin")
    cumsum, cumprod, dot = _method("cumsum"), _method("cumprod"), _method("dot")
    clip, round = _method("clip"), _method("round")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")
    ravel = flatten = _method("ravel")
    __neg__, __pos__, __abs__ = _method("negative"), _method("positive"), _method("abs")
    __invert__ = _method("bitwise_invert")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__ = _operator("bitwise_left_shift")
    __rlshift__ = _operator("bitwise_left_shift", True)
    __rshift__ = _operator("bitwise_right_shift")
    __rrshift__ = _operator("bitwise_right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __eq__(self, other: Operand) -> Variable:  # type: ignore[override]
        return _operator("equal")(self, other)

    def __ne__(self, other: Operand) -> Variable:  # type: ignore[override]
        return _operator("not_equal")(self, other)

    __hash__ = object.__hash__

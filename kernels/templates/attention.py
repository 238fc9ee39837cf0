"""Flash attention. The output and its three gradients are each one pass, a *sweep*, of the form:

    result[row] = the sum over the visited rows of weight(row, visited) * carried[visited]

An invocation keeps its own rows and their sums in registers, and works out each weight from one or
two products of rows. So no score is ever stored, no sum is shared, and the order of every sum is
fixed. The forward sweep normalises as it goes, and leaves the statistics from which the others
make the same probabilities again.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, ceil_divide, evaluate
from sdgraph.base.dtypes import bool_, float32
from sdgraph.base.shapes import size_of
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.index import Index, counter, flatten, unflatten
from sdgraph.kernels.codegen.kernel import Kernel, Launch
from sdgraph.kernels.codegen.scalars import wrap
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.values import Tensor, Value
from sdgraph.kernels.codegen.wgsl_functions import define
from sdgraph.kernels.schedules.attention import MAX_WIDTH, Extents, SweepTiling, choose_tiling

Target = Literal["output", "query", "key", "value"]
OPERANDS = ("query", "key", "value")

#: How far a score may exceed the peak before the sums are rescaled, which is then seldom.
_HEADROOM = 4.0

define("""
    // exp(score - peak), where the score is not far above the peak. It may be -infinity or NaN.
    fn relative_weight(score: f32, peak: f32) -> f32 {
        let gap = score - peak;
        return select(select(exp(gap), 0.0, gap < -87.0), gap, is_nan(gap));
    }

    fn add_lanes(x: vec4<f32>) -> f32 { return (x.x + x.y) + (x.z + x.w); }
""")


class _Roles(NamedTuple):
    """The role of each operand. An invocation *owns* some rows, and *visits* the others in a loop.

    Attributes:
        products: the owned and the visited operand of each product. The first gives the score, and
            the second the cotangent of the probability.
    """

    products: tuple[tuple[str, str], ...]
    carried: str

    @property
    def owns_queries(self) -> bool:
        return self.products[0][0] == "query"

    @property
    def visited(self) -> list[str]:
        return list(dict.fromkeys([*(name for _, name in self.products), self.carried]))


_ROLES: dict[Target, _Roles] = {
    "output": _Roles((("query", "key"),), "value"),
    "query": _Roles((("query", "key"), ("cotangent", "value")), "key"),
    "key": _Roles((("key", "query"), ("value", "cotangent")), "query"),
    "value": _Roles((("key", "query"),), "cotangent"),
}


@dataclass(eq=False)
class Sweep(Kernel[SweepTiling]):
    """Stores the output of attention, or the gradient of one operand, as `target` says.

    Attributes:
        operands: arrays of shape `(items, time, width)`, by name. All have a `query`, a `key` and a
            `value`. A gradient also has the output's `cotangent`, and for each query three
            `statistics`: its peak score, one over its total weight, and `sum(cotangent * output)`.
        mask: for each item, query and key, a bool that keeps the score or a float to add to it.
        factor: likewise, what the probability is multiplied by.
        outputs: the result. The output of attention is followed by the first two statistics.
    """

    target: Target
    operands: Mapping[str, Value]
    mask: Value
    factor: Value
    scale: float
    causal: bool
    outputs: Sequence[Tensor]

    @property
    def roles(self) -> _Roles:
        """The roles of the operands."""
        return _ROLES[self.target]

    @property
    def lengths(self) -> tuple[Size, Size, Size]:
        """The number of items, and of the owned and the visited rows in each."""
        items, queries, keys = self.mask.shape
        return (items, queries, keys) if self.roles.owns_queries else (items, keys, queries)

    def blocks(self, name: str) -> int:
        """The width of an operand, in blocks of four."""
        return evaluate(ceil_divide(self.operands[name].shape[2], 4), {})

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> SweepTiling:
        roles = self.roles
        items, owned, visited = sizes.largest(self.lengths)
        multiplied = sum(self.blocks(name) for name, _ in roles.products)
        loaded = sum(map(self.blocks, roles.visited))
        extents = Extents(items, owned, visited, multiplied, self.blocks(roles.carried), loaded)
        return choose_tiling(device, extents, isinstance(size_of(self.lengths), int))

    def candidates(self, device: DeviceInfo, sizes: SizeClass) -> list[SweepTiling]:
        chosen = self.schedule(device, sizes)
        fitting = (n for n in (1, 2, 4) if 4 * n * max(map(self.blocks, OPERANDS)) <= MAX_WIDTH)
        return [replace(chosen, rows=n) for n in fitting if n != chosen.rows]

    def launches(self, schedule: SweepTiling) -> list[Launch]:
        return [_Printer(self, schedule).launch()]


class _Printer:
    """Prints one shader. Positions along a width count blocks of four."""

    def __init__(self, kernel: Sweep, tiling: SweepTiling) -> None:
        self.kernel, self.tiling, self.roles = kernel, tiling, kernel.roles
        self.code = Code(tiling.workgroup_size, vectorise=True, rolled=tiling.rolled)
        self.items, self.owned, self.visited = kernel.lengths
        self.item = counter("item", self.items)
        self.rows = [counter(f"row{n}", self.owned) for n in range(tiling.rows)]
        strip = -(-kernel.blocks(self.roles.carried) // tiling.strips)
        self.sums = [[f"sum{n}_{block}" for block in range(strip)] for n in range(tiling.rows)]

    def launch(self) -> Launch:
        code, kernel, tiling = self.code, self.kernel, self.tiling
        owned_operands = [name for name, _ in self.roles.products]
        for name in (*owned_operands, *self.roles.visited):
            self._print_loader(name)
        self._print_store()
        height = tiling.workgroup_size * tiling.rows
        grid = (self.items, ceil_divide(self.owned, height), tiling.strips)
        tiles = size_of(grid)
        with code.main():
            tile = code.counter("tile", "workgroup", tiles)
            code.line(f"if (tile >= {code.index(tiles)}) {{ return; }}")
            item, band, strip = unflatten(tile, grid)
            code.line(f"""
                let item = {code.index(item)};
                let first_row = {code.index(band * height)};
                let first_block = {code.index(strip * len(self.sums[0]))};
                let own_row = first_row + local * {tiling.rows};
            """)
            for n, sums in enumerate(self.sums):
                # A spare row repeats the last one's work, since its invocation shares in the loads.
                code.line(f"let row{n} = min(own_row + {n}, {code.index(self.owned - 1)});")
                for name in owned_operands:
                    self._load_own(name, n)
                code.line("\n".join(f"var {name} = vec4(0.0f);" for name in sums))
                if kernel.target == "output":
                    code.variable(f"peak{n}", code.constant(np.finfo(float32).min, float32))
                    code.line(f"var total{n} = 0.0f;")
            with self._visiting(height) as visited:
                self._visit(visited)
            for n in range(tiling.rows):
                with code.block(f"if (own_row + {n} < {code.index(self.owned)})"):
                    self._store(n)
        width = sum(map(kernel.blocks, (*owned_operands, self.roles.carried))) * 4
        return code.finish(
            tiles,
            part="" if kernel.target == "output" else f"{kernel.target} gradient",
            work=2 * tiles * height * self.visited * width,
            dense=True,
        )

    def _load_own(self, name: str, n: int) -> None:
        """Load owned row `n` into registers. It loops, so that the driver compiles one load."""
        code, blocks, row = self.code, self.kernel.blocks(name), f"{name}{n}"
        code.line(f"var {row}: array<vec4<f32>, {blocks}>;")
        with code.loop("block", blocks, stop=code.bound(blocks)):
            code.line(f"{row}[block] = load_{name}(item, row{n}, block);")
        code.line("\n".join(f"let {row}_{block} = {row}[{block}];" for block in range(blocks)))

    @contextmanager
    def _visiting(self, height: int) -> Iterator[Size]:
        """Print the loop over the visited rows. A causal mask shortens it."""
        code, span = self.code, self.tiling.span
        start, stop = "0", code.index(self.visited)
        if self.kernel.causal and self.roles.owns_queries:
            stop = f"min(first_row + {height}, {stop})"
        elif self.kernel.causal:
            start = "first_row"
        if self.tiling.sharing == "workgroup":
            with code.block(f"for (var base = {start}; base < {stop}; base += {span})"):
                code.line(f"let end = min(base + {span}, {stop});")
                for name in self.roles.visited:
                    self._stage(name)
                code.line("workgroupBarrier();")
                with code.loop("visited", self.visited, "base", "end") as visited:
                    yield visited
                code.line("workgroupBarrier();")
        else:
            with code.loop("visited", self.visited, start, stop) as visited:
                yield visited

    def _stage(self, name: str) -> None:
        blocks, tiling = self.kernel.blocks(name), self.tiling
        self.code.declare(f"var<workgroup> {name}_tile: array<vec4<f32>, {tiling.span * blocks}>;")
        self.code.line(f"""
            for (var n = local; n < (end - base) * {blocks}; n += {tiling.workgroup_size}) {{
                {name}_tile[n] = load_{name}(item, base + n / {blocks}, n % {blocks});
            }}
        """)

    def _visit(self, visited: Size) -> None:
        """Add one visited row to the sums. It is skipped if the mask hides it from all the rows."""
        code, roles = self.code, self.roles
        masked = [self._is_kept(row, visited) for row in self.rows]
        wanted = " | ".join(masked)
        if self.tiling.sharing == "subgroup":
            wanted = f"subgroupAny({wanted})"
        with nullcontext() if "true" in masked else code.block(f"if ({wanted})"):
            other = code.counter("other", "visited", self.visited)  # keeps the work in here
            for number, (own, name) in enumerate(roles.products):
                totals = [f"product{n}_{number}" for n in range(len(self.rows))]
                code.line("\n".join(f"var {total} = vec4(0.0f);" for total in totals))
                for block, vector in enumerate(self._read(name, self.kernel.blocks(name), None)):
                    for n, total in enumerate(totals):
                        code.line(f"{total} = fma({own}{n}_{block}, {vector}, {total});")
            for n, row in enumerate(self.rows):
                self._print_weight(n, self._pair(row, other), masked[n])
            first = "first_block" if self.tiling.strips > 1 else None
            for block, vector in enumerate(self._read(roles.carried, len(self.sums[0]), first)):
                for n, sums in enumerate(self.sums):
                    code.line(f"{sums[block]} = fma(weight{n}, {vector}, {sums[block]});")

    def _pair(self, row: Size, visited: Size) -> Index:
        """The item, the query and the key."""
        return (self.item, row, visited) if self.roles.owns_queries else (self.item, visited, row)

    def _is_kept(self, row: Size, visited: Size) -> str:
        mask = self.kernel.mask
        return mask.at(self.code, self._pair(row, visited)) if mask.dtype == bool_ else "true"

    def _read(self, name: str, count: int, first: str | None) -> Iterator[str]:
        """Print the loads of `count` blocks of the visited row, each just before it is used."""
        code, tiling, blocks = self.code, self.tiling, self.kernel.blocks(name)
        loaded = ""
        for block in range(count):
            position = f"{first} + {block}" if first else str(block)
            if tiling.sharing == "workgroup":
                inside = f"min({position}, {blocks - 1})" if first else position
                text = f"{name}_tile[(other - base) * {blocks} + {inside}]"
            elif tiling.sharing == "subgroup":
                if block % tiling.span == 0:
                    own = f"{position} + local % {tiling.span}"
                    loaded = code.let(f"load_{name}(item, other, {own})", float32)
                text = f"subgroupBroadcast({loaded}, {block % tiling.span}u)"
            else:
                text = f"load_{name}(item, other, {position})"
            yield code.let(text, float32)

    def _print_weight(self, n: int, pair: Index, kept: str) -> None:
        """Print `weight<n>`, for one of the invocation's rows."""
        code, kernel = self.code, self.kernel
        score = f"add_lanes(product{n}_0) * {code.constant(kernel.scale, float32)}"
        if kernel.mask.dtype != bool_:
            score += f" + {kernel.mask.at(code, pair)}"
        seen = kept
        if kernel.causal:
            seen += f" & ({code.index(pair[2])} <= {code.index(pair[1])})"
        code.line(f"let score{n} = {score};")
        code.line(f"let seen{n} = {seen.removeprefix('true & ')};")
        factor = kernel.factor.at(code, pair)
        if kernel.target == "output":
            with code.block(f"if (seen{n} & (score{n} > peak{n} + {_HEADROOM}))"):
                code.line(f"let shrink = relative_weight(peak{n}, score{n});")
                code.line("\n".join(f"{name} *= shrink;" for name in (f"total{n}", *self.sums[n])))
                code.line(f"peak{n} = score{n};")
            code.line(f"""
                let share{n} = select(0.0, relative_weight(score{n}, peak{n}), seen{n});
                total{n} += share{n};
                let weight{n} = vec4(share{n} * {factor});
            """)
            return

        def statistic(column: int) -> str:
            return kernel.operands["statistics"].at(code, (*pair[:2], column))

        slope: str = factor
        if kernel.target != "value":
            slope = f"(add_lanes(product{n}_1) * {factor} - {statistic(2)})"
        code.line(f"""
            let probability{n} = relative_weight(score{n}, {statistic(0)}) * {statistic(1)};
            let weight{n} = vec4(select(0.0, probability{n} * {slope}, seen{n}));
        """)

    def _store(self, n: int) -> None:
        code, kernel = self.code, self.kernel
        gain: str = code.constant(1 if kernel.target == "value" else kernel.scale, float32)
        if kernel.target == "output":
            gain = "inverse"
            code.line(f"let inverse = select(1.0 / total{n}, 1.0, magnitude_bits(total{n}) == 0u);")
            with code.block("if (first_block == 0)"):
                address = flatten((self.item, self.rows[n], 0), (self.items, self.owned, 2))
                code.store(kernel.outputs[1], address, [f"peak{n}", "inverse"])
        code.line(f"var sums = array({', '.join(self.sums[n])});")
        with code.loop("block", len(self.sums[n]), stop=code.bound(len(self.sums[n]))):
            code.line(f"store(item, row{n}, first_block + block, sums[block] * {gain});")

    def _print_loader(self, name: str) -> None:
        """Print the loader of a block. Past the width, blocks repeat the last, and lanes are 0."""
        code, operand, blocks = self.code, self.kernel.operands[name], self.kernel.blocks(name)
        _, length, width = operand.shape
        with code.function(f"fn load_{name}(item: i32, row: i32, block: i32) -> vec4<f32>"):
            start = 4 * code.counter("inside", f"min(block, {blocks - 1})", blocks)
            lanes = []
            for lane in range(4):
                column, exists = start + lane, code.nonnegative(width - 1 - start - lane)
                if exists != "true":
                    column = code.counter(
                        f"column{lane}", f"min({code.index(column)}, {width - 1})", width
                    )
                element = operand.at(code, (self.item, counter("row", length), column))
                lanes.append(code.select(exists, element, code.let("0.0f", float32)))
            code.line(f"return vec4<f32>({', '.join(lanes)});")

    def _print_store(self) -> None:
        code, tensor = self.code, self.kernel.outputs[0]
        width, blocks = tensor.shape[-1], self.kernel.blocks(self.roles.carried)
        start = (self.item * self.owned + counter("row", self.owned)) * width
        start += 4 * counter("block", blocks)
        with code.function("fn store(item: i32, row: i32, block: i32, sum: vec4<f32>)"):
            for lanes in ["xyzw"] if width % 4 == 0 else "xyzw":
                lane = "xyzw".index(lanes[0])
                with code.block(f"if (4 * block + {lane} < {width})"):
                    code.store(
                        tensor, start + lane, [wrap(f"sum.{x}", tensor.dtype) for x in lanes]
                    )

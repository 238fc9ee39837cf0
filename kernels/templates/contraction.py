"""The contraction template: batched matrix multiplication (GEMM), in register tiles.

It knows its operands only through three hooks, which it prints as WGSL functions: `left` and
`right` load a 4x4 block, and `store` runs the epilogue on four outputs. A convolution is a product
whose `left` reads through a sliding window, so no buffer of patches ever exists. A block is loaded
with `vec4`s along whichever of its axes is contiguous.
"""

from collections import defaultdict
from dataclasses import dataclass

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, ceil_divide
from sdgraph.base.dtypes import float32
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.index import counter, setting, unflatten
from sdgraph.kernels.codegen.kernel import Epilogue, Kernel, Launch
from sdgraph.kernels.codegen.scalars import Expr, wrap
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.values import Result, Tensor, Value
from sdgraph.kernels.codegen.wgsl_functions import define
from sdgraph.kernels.schedules.common import vector_width
from sdgraph.kernels.schedules.contraction import (
    DEPTH,
    Problem,
    Tiling,
    choose_tiling,
    other_tilings,
    split,
)
from sdgraph.kernels.schedules.reduction import RowSchedule
from sdgraph.kernels.templates.reduction import sum_of_parts

#: A tall register tile is multiplied this many rows at a time, each group under its own `if`. That
#: skips rows past the edge. It also pays where there are none: in one long block, LLVM interleaves
#: all the sums, and spills each of them several times.
_GUARDED_ROWS = 8

define("""
    // sum + b * a, as fused multiply-adds.
    fn accumulate(sum: vec4<f32>, a: vec4<f32>, b: mat4x4<f32>) -> vec4<f32> {
        let half = fma(vec4(a.y), b[1], fma(vec4(a.x), b[0], sum));
        return fma(vec4(a.w), b[3], fma(vec4(a.z), b[2], half));
    }
""")


@dataclass(eq=False)
class Contraction(Kernel[Tiling]):
    """`left @ right`, of shapes `(batch, rows, length)` and `(batch, length, columns)`."""

    left: Value
    right: Value
    result: Result
    epilogue: Epilogue

    @property
    def extents(self) -> tuple[Size, Size, Size, Size]:
        """The fields of a `Problem`, as symbolic sizes."""
        batch, rows, length = self.left.shape
        return batch, rows, self.right.shape[2], length

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> Tiling:
        typical = Problem(*(max(sizes.typical(extent), 1) for extent in self.extents))
        return split(choose_tiling(device, typical), device, Problem(*sizes.largest(self.extents)))

    def candidates(self, device: DeviceInfo, sizes: SizeClass) -> list[Tiling]:
        problem = Problem(*sizes.largest(self.extents))
        return [split(tiling, device, problem) for tiling in other_tilings(device, problem)]

    def launches(self, schedule: Tiling) -> list[Launch]:
        if schedule.parts == 1:
            return [_Printer(self, schedule, 1).launch()]
        batch, rows, columns, _ = self.extents
        parts, outputs = setting("parts", schedule.parts), batch * rows * columns
        partials = Tensor((parts, outputs), float32, "partial products")
        partial = Result(partials.shape, float32)
        product = Contraction(self.left, self.right, partial, Epilogue(((partials, partial),)))
        total = sum_of_parts(partials, self.result, self.epilogue)
        return [
            _Printer(product, schedule, parts).launch(),
            *total.launches(RowSchedule(schedule.workgroup_size, across=vector_width(outputs))),
        ]


class _Printer:
    """Prints the shader. Indices count blocks of four, except for the row given to `store`."""

    def __init__(self, kernel: Contraction, tiling: Tiling, parts: Size) -> None:
        self.kernel, self.tiling, self.parts = kernel, tiling, parts
        self.batch, self.rows, self.columns, self.length = kernel.extents
        self.code = Code(tiling.workgroup_size, vectorise=True, rolled=tiling.rolled)
        self.sums = [
            [f"sum{row}_{block}" for block in range(tiling.columns // 4)]
            for row in range(tiling.rows)
        ]

    def launch(self) -> Launch:
        code, tiling = self.code, self.tiling
        self._print_loader("left", self.kernel.left, self.rows, transposed=False)
        self._print_loader("right", self.kernel.right.permute((0, 2, 1)), self.columns, True)
        self._print_store()
        tile_rows, tile_columns = tiling.tile
        grid = (self.parts, self.batch, ceil_divide(self.rows, tile_rows))
        grid_columns = ceil_divide(self.columns, tile_columns)
        tiles = grid[0] * grid[1] * grid[2] * grid_columns
        team = tiling.team_rows * tiling.team_columns
        with code.main():
            own = "workgroup" if tiling.sharing == "workgroup" else f"invocation / {team}"
            tile = code.counter("tile", own, tiles)
            code.line(f"if (tile >= {code.index(tiles)}) {{ return; }}")
            part, batch, row, column = unflatten(tile, (*grid, grid_columns))
            steps = ceil_divide(self.length, 4)
            share = ceil_divide(steps, self.parts)
            code.line(f"""
                let batch = {code.index(batch)};
                let tile_row = {code.index(row * tile_rows)};
                let tile_column = {code.index(column * (tile_columns // 4))};
                let own_row = local % {team} / {tiling.team_columns} * {tiling.rows};
                let own_column = local % {tiling.team_columns} * {tiling.columns // 4};
                let start = {code.index(part * share)};
                let stop = min(start + {code.index(share)}, {code.index(steps)});
            """)
            for row_sums in self.sums:
                code.line(" ".join(f"var {name} = vec4(0.0f);" for name in row_sums))
            if tiling.sharing == "workgroup":
                self._multiply_staged()
            else:
                self._multiply_in_registers()
            self._store_tile(part * self.batch + batch)
        return code.finish(
            ceil_divide(tiles * team, tiling.workgroup_size),
            part="" if self.parts == 1 else "partial",
            work=2 * self.batch * self.rows * self.columns * self.length,
            dense=True,
        )

    def _multiply_in_registers(self) -> None:
        code, tiling = self.code, self.tiling
        with code.block(f"for (var step = start; step < {code.bound('stop')}; step++)"):
            for block in range(tiling.columns // 4):
                code.line(f"let b{block} = right(batch, tile_column + own_column + {block}, step);")
            if tiling.sharing == "subgroup":
                lane = f"local % {tiling.team_columns}"
                code.line(f"let a = left(batch, tile_row / 4 + {lane}, step);")
                rows = [f"subgroupBroadcast(a[{n % 4}], {n // 4}u)" for n in range(tiling.rows)]
            elif tiling.rows == 1:
                code.line("let a = left(batch, tile_row, step);")
                rows = ["a[0]"]
            else:
                for block in range(tiling.rows // 4):
                    code.line(f"let a{block} = left(batch, tile_row / 4 + {block}, step);")
                rows = [f"a{n // 4}[{n % 4}]" for n in range(tiling.rows)]
            if tiling.rows <= _GUARDED_ROWS:
                self._accumulate(rows)
                return
            for first in range(0, tiling.rows, _GUARDED_ROWS):
                with code.block(f"if (tile_row + {first} < {code.index(self.rows)})"):
                    self._accumulate(rows[first : first + _GUARDED_ROWS], first)

    def _multiply_staged(self) -> None:
        code, tiling = self.code, self.tiling
        rows, blocks, size = tiling.tile[0], tiling.team_columns, tiling.workgroup_size
        code.declare(f"""
            var<workgroup> left_tile: array<array<vec4<f32>, {rows}>, {DEPTH}>;
            var<workgroup> right_tile: array<array<vec4<f32>, {blocks}>, {4 * DEPTH}>;
        """)
        with code.block(f"for (var base = start; base < stop; base += {DEPTH})"):
            code.line(f"""
                for (var n = local; n < {rows // 4 * DEPTH}; n += {size}) {{
                    let row = n / {DEPTH};
                    let step = n % {DEPTH};
                    var a = mat4x4<f32>();
                    if (base + step < stop) {{ a = left(batch, tile_row / 4 + row, base + step); }}
                    left_tile[step][4 * row] = a[0];
                    left_tile[step][4 * row + 1] = a[1];
                    left_tile[step][4 * row + 2] = a[2];
                    left_tile[step][4 * row + 3] = a[3];
                }}
                for (var n = {size - 1} - local; n < {blocks * DEPTH}; n += {size}) {{
                    let column = n % {blocks};
                    let step = n / {blocks};
                    var b = mat4x4<f32>();
                    if (base + step < stop) {{
                        b = right(batch, tile_column + column, base + step);
                    }}
                    right_tile[4 * step][column] = b[0];
                    right_tile[4 * step + 1][column] = b[1];
                    right_tile[4 * step + 2][column] = b[2];
                    right_tile[4 * step + 3][column] = b[3];
                }}
                workgroupBarrier();
            """)
            with code.block(f"for (var step = 0; step < {DEPTH}; step++)"):
                block = ", ".join(f"right_tile[4 * step + {n}][own_column]" for n in range(4))
                code.line(f"let b0 = mat4x4({block});")
                self._accumulate([f"left_tile[step][own_row + {n}]" for n in range(tiling.rows)])
            code.line("workgroupBarrier();")

    def _accumulate(self, rows: list[str], first: int = 0) -> None:
        for number, row in enumerate(rows, first):
            self.code.line(f"let row{number} = {row};")
            for block, name in enumerate(self.sums[number]):
                self.code.line(f"{name} = accumulate({name}, row{number}, b{block});")

    def _store_tile(self, matrix: Size) -> None:
        # A loop, so that the driver compiles the epilogue once and not for every output.
        code, blocks = self.code, self.tiling.columns // 4
        code.line(f"""
            var sums = array({", ".join(name for row in self.sums for name in row)});
            for (var n = 0; n < {code.bound(self.tiling.rows * blocks)}; n++) {{
                let row = tile_row + own_row + n / {blocks};
                let block = tile_column + own_column + n % {blocks};
                if (row < {code.index(self.rows)} && 4 * block < {code.index(self.columns)}) {{
                    store({code.index(matrix)}, row, block, sums[n]);
                }}
            }}
        """)

    def _print_loader(self, name: str, operand: Value, extent: Size, transposed: bool) -> None:
        """Print the loader of a block. Past an edge, rows repeat the last, and steps are zero."""
        code = self.code
        with code.function(f"fn {name}(batch: i32, block: i32, step: i32) -> mat4x4<f32>"):
            if name == "left" and self.tiling.rows == 1:
                outer = [counter("block", extent)] * 4
            else:
                blocks = ceil_divide(extent, 4)
                block = code.counter("inside", f"min(block, {code.index(blocks - 1)})", blocks)
                outer = self._clamped_positions("outer", block, extent)
            step, batch = counter("step", ceil_divide(self.length, 4)), counter("batch", self.batch)
            inner = self._clamped_positions("inner", step, self.length)
            vectors = defaultdict(list)
            for row, position in enumerate(outer):
                for lane in range(4):
                    element = operand.at(code, (batch, position, inner[lane]))
                    exists = code.nonnegative(self.length - 1 - 4 * step - lane if lane else 0)
                    element = code.select(exists, element, Expr("0.0", float32))
                    vectors[lane if transposed else row].append(element)
            texts = (f"    vec4<f32>({', '.join(vector)}),\n" for vector in vectors.values())
            code.line(f"return mat4x4(\n{''.join(texts)});")

    def _clamped_positions(self, name: str, block: Size, extent: Size) -> list[Size]:
        """The four positions of a block, clamped to an axis of `extent`."""
        code, positions = self.code, [4 * block + lane for lane in range(4)]
        if extent % 4 == 0:
            return positions
        if isinstance(block, int) and isinstance(extent, int):
            return [min(4 * block + lane, extent - 1) for lane in range(4)]
        last = code.index(extent - 1)
        return [
            code.counter(f"{name}{lane}", f"min({code.index(position)}, {last})", extent)
            for lane, position in enumerate(positions)
        ]

    def _print_store(self) -> None:
        code, result, columns = self.code, self.kernel.result, self.columns
        start = counter("matrix", self.parts * self.batch) * self.rows + counter("row", self.rows)

        def lanes(*texts: str) -> list[dict[Result, Expr]]:
            return [{result: code.let(wrap(text, result.dtype), result.dtype)} for text in texts]

        with code.function("fn store(matrix: i32, row: i32, block: i32, sum: vec4<f32>)"):
            if columns % 4 == 0:
                address = start * columns + 4 * counter("block", columns // 4)
                self.kernel.epilogue.write(code, address, lanes(*(f"sum.{c}" for c in "xyzw")))
                return
            stop = f"min(4 * block + 4, {code.index(columns)})"
            with code.loop("column", columns, "4 * block", stop) as column:
                self.kernel.epilogue.write(code, start * columns + column, lanes("sum[column & 3]"))

"""Shows a graph: as a table, as a networkx graph, as Graphviz text and in a notebook."""

from __future__ import annotations

import html
import shutil
import subprocess
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sdgraph.base.dims import evaluate
from sdgraph.base.text_tables import printable, table
from sdgraph.graph.names import is_generated
from sdgraph.graph.variable import Variable

if TYPE_CHECKING:
    import networkx

    from sdgraph.graph.graph import Graph

#: Graphviz takes too long over more nodes than this, so a notebook shows the table.
_MAX_DRAWN = 500
COLOURS = {
    "placeholder": "#cfe8ff",
    "parameter": "#d4f0d0",
    "state": "#fff2c2",
    "constant": "#eeeeee",
    "forward": "#ffffff",
    "backward": "#ffe0d6",
    "update": "#fff2c2",
}


def summary(graph: Graph) -> str:
    """A row for each variable, then the totals. Scalar literals appear where they are used."""
    rows = [
        (v.name, _maker(v), v.shape, v.dtype, ", ".join(map(_mention, _inputs(v))))
        for v in _variables(graph)
        if not _is_scalar_literal(v)
    ]
    trained = sum(evaluate(parameter.size, {}) for parameter in graph.parameters)
    totals = f"{len(graph.nodes)} nodes, {len(graph.parameters)} parameters of {trained:,} values"
    return table(("name", "op", "shape", "dtype", "inputs"), rows) + "\n" + totals


def to_networkx(graph: Graph) -> networkx.DiGraph[str]:
    """A vertex for each variable, with the attributes `kind`, `op`, `shape` and `dtype`."""
    import networkx

    result: networkx.DiGraph[str] = networkx.DiGraph()
    for v in _variables(graph):
        op = v.node.op.name if v.node else None
        result.add_node(v.name, kind=v.kind, op=op, shape=v.shape, dtype=v.dtype)
        result.add_edges_from((x.name, v.name) for x in _inputs(v))
    return result


def to_dot(graph: Graph) -> str:
    """A box for each variable, coloured by its kind or phase. Names appear only inside labels."""
    drawn = (v for v in _variables(graph) if not _is_scalar_literal(v))
    numbers = {variable: number for number, variable in enumerate(drawn)}
    lines = []
    for v, number in numbers.items():
        literals = "".join(f" {_mention(x)}" for x in _inputs(v) if x not in numbers)
        label = "\\n".join(map(dot_text, (v.name, _maker(v) + literals, f"{v.dtype} {v.shape}")))
        colour = COLOURS[v.node.phase if v.node else v.kind]
        lines.append(f'v{number} [label="{label}", fillcolor="{colour}"];')
        lines += [f"v{numbers[x]} -> v{number};" for x in _inputs(v) if x in numbers]
    return digraph(lines)


def digraph(lines: Iterable[str]) -> str:
    """A Graphviz file of these statements, in the style that all our pictures share."""
    style = 'node [shape=box, style="rounded,filled", fontname="sans-serif", fontsize=10];'
    return "digraph {\n" + "".join(f"  {line}\n" for line in (style, *lines)) + "}\n"


def dot_text(text: str) -> str:
    """`text`, safe between the double quotes of a Graphviz label."""
    return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def mime_bundle(graph: Graph) -> dict[str, str]:
    """What a notebook shows: a picture where Graphviz is installed, and otherwise the table."""
    program = shutil.which("dot")
    if program and len(graph.nodes) <= _MAX_DRAWN:
        drawn = subprocess.run(
            [program, "-Tsvg"], input=to_dot(graph), capture_output=True, encoding="utf-8"
        )
        if drawn.returncode == 0:
            return {"image/svg+xml": drawn.stdout, "text/plain": repr(graph)}
    return {"text/html": f"<pre>{html.escape(summary(graph))}</pre>", "text/plain": repr(graph)}


def _variables(graph: Graph) -> list[Variable]:
    return graph.leaves + [output for node in graph.nodes for output in node.outputs]


def _inputs(variable: Variable) -> tuple[Variable, ...]:
    return variable.node.inputs if variable.node else ()


def _maker(variable: Variable) -> str:
    return variable.node.op.name if variable.node else "frozen " * variable.frozen + variable.kind


def _is_scalar_literal(variable: Variable) -> bool:
    node = variable.node
    return bool(
        node and node.op.literal is not None and not variable.shape and is_generated(variable.name)
    )


def _mention(variable: Variable) -> str:
    if variable.node and _is_scalar_literal(variable):
        return f"{variable.node.op.literal:g}"
    return variable.name

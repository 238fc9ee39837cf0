"""Lets elementwise updates share a dispatch, since a small one costs less than its launch.

This follows ordering, which decides the updates that are in place. Those take one binding, where
grouping had to allow for two.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from sdgraph.compiler.fusion.binding_limits import Bindings
from sdgraph.compiler.fusion.grouping import Group
from sdgraph.compiler.fusion.inlining import MAX_COST
from sdgraph.graph.variable import Variable

#: The most elements of an update that shares a dispatch. Larger ones would gain little, and each
#: would be compiled again where a network's layers now have one shader.
_SMALL = 1 << 12
_MAX_BUNDLE_COST = 8 * MAX_COST

_Other = TypeVar("_Other")


def bundle_updates(
    steps: Iterable[Group | _Other],
    before: Callable[[Group], Iterable[Group | _Other]],
    in_place: Mapping[Variable, Variable],
    readers: Mapping[Variable, Sequence[Group]],
    results: Collection[Variable],
    bindings: Bindings,
) -> list[Group | _Other]:
    """The same steps, with each update moved up into the latest bundle if it can run there.

    Args:
        before: gives the steps that one must follow.
        in_place: the state that each new value overwrites.
        readers: the groups that load each value.
        results: the values that must be stored, whoever reads them.
    """

    def stored(groups: Sequence[Group]) -> list[Variable]:
        made = (value for group in groups for value in group.made)
        return [x for x in made if x in results or not set(groups).issuperset(readers.get(x, ()))]

    def fits(groups: Sequence[Group]) -> bool:
        whole = _joined(groups)
        bound = {*whole.inputs, *(in_place.get(value, value) for value in stored(groups))}
        changed = {*whole.made, *(in_place[value] for value in whole.made if value in in_place)}
        # An invocation has only its own element of what the dispatch makes or overwrites.
        return (
            bindings.count(bound) <= bindings.room
            and sum(piece.cost for piece in whole.pieces) <= _MAX_BUNDLE_COST
            and all(
                repeat == 1 and x.size == piece.node.outputs[0].size
                for piece in whole.pieces
                for x, repeat in piece.reads.items()
                if x in changed
            )
        )

    places: dict[Group | _Other, int] = {}
    bundles: dict[int, list[Group]] = {}
    order: list[Group | _Other] = []
    latest = None
    for step in steps:
        places[step] = len(order)
        if isinstance(step, Group) and _is_small_update(step, in_place):
            follows = max((places[other] for other in before(step)), default=0)
            if latest is not None and follows <= latest and fits([*bundles[latest], step]):
                bundles[latest].append(step)
                places[step] = latest
                continue
            latest, bundles[len(order)] = len(order), [step]
        order.append(step)
    for place, groups in bundles.items():
        if len(groups) > 1:
            order[place] = _joined(groups)
    return order


def _is_small_update(group: Group, in_place: Mapping[Variable, Variable]) -> bool:
    size = group.made[0].size
    small = isinstance(size, int) and 0 < size <= _SMALL
    return small and not group.anchors and any(value in in_place for value in group.made)


def _joined(groups: Sequence[Group]) -> Group:
    pieces = (piece for group in groups for piece in group.pieces)
    return Group(sorted(pieces, key=lambda piece: piece.position), is_bundle=True)

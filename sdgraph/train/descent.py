"""From a batch's gradients to the updates of a step: accumulate, clip, and ask the optimisers.

All that changes from step to step is graph state, so a step that fails a check changes none of it.
"""

import functools
import operator
from collections.abc import Mapping, Sequence

from sdgraph import ops
from sdgraph.base.dtypes import accumulator, int32, promote
from sdgraph.base.errors import GraphError
from sdgraph.graph.operands import cast
from sdgraph.graph.variable import Variable
from sdgraph.ops.checks import Check, CheckConfig
from sdgraph.optim import Clock, Slots
from sdgraph.train.annex import Annex
from sdgraph.train.groups import Group
from sdgraph.train.loss_scale import LossScale

Updates = dict[Variable, Variable]


class Descent:
    """The two kinds of step, as updates for an executor.

    Attributes:
        steps: the state that counts the steps taken.
        collecting: the updates of a step that only adds its gradients to those accumulated.
        applying: the updates of a step that changes the parameters.
        norm: the length of the gradient, averaged over what is accumulated, before clipping.
    """

    def __init__(
        self,
        annex: Annex,
        groups: Sequence[Group],
        gradients: Mapping[Variable, Variable],
        weight: Variable,
        *,
        clip_norm: float | None,
        accumulate: int,
        scale: LossScale | None,
    ) -> None:
        self._annex = annex
        self._dtype = accumulator(promote(*(parameter.dtype for parameter in gradients)))
        self.steps = annex.state("steps", (), int32)
        taken = self.steps + 1
        self.collecting: Updates = {self.steps: taken}
        self.applying: Updates = {self.steps: taken}

        gradients = {each: cast(gradient, self._dtype) for each, gradient in gradients.items()}
        if accumulate > 1:
            gradients = self._averaged(gradients, cast(weight, self._dtype))
        squares = (ops.sum(ops.square(gradient)) for gradient in gradients.values())
        self.norm = ops.sqrt(functools.reduce(operator.add, squares))
        if clip_norm is not None:
            norm = self.norm if scale else require_finite(self.norm, "the gradient's norm")
            factor = ops.minimum(clip_norm / (norm + 1e-6), 1)
            gradients = {each: gradient * factor for each, gradient in gradients.items()}
        usable = ops.isfinite(self.norm)
        if scale:  # this keeps all of a parameter's update in one kernel, after the norm
            gradients = {each: ops.where(usable, x, 0) for each, x in gradients.items()}

        count = taken // accumulate if accumulate > 1 else taken
        count = cast(count - scale.skipped if scale else count, self._dtype)
        for number, group in enumerate(groups):
            changes = self._optimised(number, group, gradients, count)
            if scale:
                changes = {old: ops.where(usable, new, old) for old, new in changes.items()}
            self.applying |= changes
        if scale:
            self.applying |= scale.updates(usable)

    def _averaged(self, gradients: Mapping[Variable, Variable], weight: Variable) -> Updates:
        """Weighted, so that batches of any sizes give the gradient of all of them."""

        def add(name: str, term: Variable) -> Variable:
            state = self._annex.state(f"accumulated/{name}", term.shape, term.dtype)
            self.collecting[state], self.applying[state] = state + term, ops.zeros_like(state)
            return self.collecting[state]

        total = add("weight", weight)
        return {
            each: add(f"{each.name}/gradient", weight * gradient) / total
            for each, gradient in gradients.items()
        }

    def _optimised(
        self, number: int, group: Group, gradients: Mapping[Variable, Variable], count: Variable
    ) -> Updates:
        def slots_like(variable: Variable, scope: str) -> Slots:
            annex, dtype = self._annex, self._dtype
            return Slots(lambda name: annex.state(f"{scope}/{name}", variable.shape, dtype))

        shared = slots_like(count, f"groups/{number}")
        clock = Clock(count, group.optimizer.lr, shared)
        changes: Updates = {}
        for parameter in group.parameters:
            slots = slots_like(parameter, f"slots/{parameter.name}")
            wide = cast(parameter, self._dtype)
            new = group.optimizer.update(wide, gradients[parameter], slots, clock)
            changes |= {parameter: new} | slots.updates()
        changes |= shared.updates()
        for old, new in changes.items():
            if not isinstance(new, Variable) or new.shape != old.shape:
                raise GraphError(
                    f"{type(group.optimizer).__name__}.update must give {old} a variable of its "
                    f"shape, got {new!r:.80}"
                )
        return {old: cast(new, old.dtype) for old, new in changes.items()}


def require_finite(x: Variable, what: str) -> Variable:
    """`x`, but a run in which it is NaN or infinite fails, and applies no update."""
    message = f"{what} is NaN or infinite (check the data, or lower the learning rate)"
    return Check(CheckConfig(message, "finite")).single(x, ops.isfinite(x))

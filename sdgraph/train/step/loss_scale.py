"""Dynamic loss scaling, which keeps small gradients above float16's smallest number.

The scale is graph state and changes on the device, so the host never waits to adjust it. It is
always a power of two, so scaling and unscaling round nothing.
"""

from sdgraph import ops
from sdgraph.base.dtypes import float32, int32
from sdgraph.graph.variable import Variable
from sdgraph.ops.checks import Check, CheckConfig
from sdgraph.train.step.overlay import Workspace

_INITIAL, _SMALLEST, _LARGEST = 2.0**15, 2.0**-24, 2.0**64
#: The updates in a row without an overflow after which the scale doubles.
_GROWTH_INTERVAL = 200


class LossScale:
    """An update whose gradients overflow is skipped, and halves the scale.

    Attributes:
        factor: the state by which the loss is multiplied.
        skipped: the state that counts skipped updates, which optimisers and schedules do not see.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.factor = workspace.state("loss_scale/factor", (), float32, _INITIAL)
        self.skipped = workspace.state("loss_scale/skipped", (), int32)
        self._good_steps = workspace.state("loss_scale/streak", (), int32)

    def updates(self, usable: Variable) -> dict[Variable, Variable]:
        """The new states after a step. `usable` says whether its gradients were finite."""
        good_steps = ops.where(usable, self._good_steps + 1, 0)
        grows = good_steps >= _GROWTH_INTERVAL
        factor = self.factor * ops.where(grows, 2.0, ops.where(usable, 1.0, 0.5))
        check = Check(CheckConfig("the gradient is NaN or infinite at every loss scale", "finite"))
        return {
            self.factor: check.single(ops.minimum(factor, _LARGEST), factor >= _SMALLEST),
            self.skipped: ops.where(usable, self.skipped, self.skipped + 1),
            self._good_steps: ops.where(grows, 0, good_steps),
        }

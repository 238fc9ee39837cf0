"""Proof that the driver ran what it was given.

When Metal's watchdog kills a command buffer, wgpu may report success, and the buffers then hold
whatever they held before. So our submissions count themselves on the device, and every read-back
compares that count with the host's.
"""

from dataclasses import dataclass

from sdgraph.base.errors import DeviceError

#: Adds one to the device's count.
COUNT = """
@group(0) @binding(0) var<storage, read_write> count: u32;

@compute @workgroup_size(1)
fn main() { count += 1u; }
"""


@dataclass(eq=False)
class Period:
    """The submissions between two read-backs. If one was dropped, all they wrote is suspect."""

    dropped: bool = False

    def require_done(self, what: object, remedy: str) -> None:
        """Raise `DeviceError` if `what`, which was last written in this period, is suspect."""
        if self.dropped:
            raise DeviceError(f"{what} was lost when the driver dropped some work; {remedy}")


class Receipts:
    """The host's side of the count.

    Attributes:
        expected: what the device's count is once all that was submitted has run.
        period: the one that the next submission belongs to.
    """

    def __init__(self) -> None:
        self.expected, self.period = 0, Period()

    def settle(self, count: int) -> bool:
        """End the period, given the device's count, and say whether all of it was run."""
        ended, self.period = self.period, Period()
        ended.dropped = count != self.expected % (1 << 32)
        return not ended.dropped

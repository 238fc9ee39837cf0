"""What ranks send each other, through a stand-in for MPI whose counts are small."""

import sys

import numpy as np
from numpy.testing import assert_array_equal

from sdgraph.train.distributed import ranks

LIMIT = 64


class SecondRank:
    """The first rank has `theirs` to broadcast, and adds 1 to every sum."""

    def __init__(self, theirs):
        self.unsent = theirs.tobytes()

    def Get_rank(self):  # noqa: N802
        return 1

    def Get_size(self):  # noqa: N802
        return 2

    def Allreduce(self, array, total):  # noqa: N802
        assert array.nbytes <= LIMIT
        total[:] = array + 1

    def Bcast(self, array, root):  # noqa: N802
        assert array.nbytes <= LIMIT
        piece, self.unsent = self.unsent[: array.nbytes], self.unsent[array.nbytes :]
        array[:] = np.frombuffer(piece, array.dtype)


def test_large_arrays_travel_in_pieces(g, rng, monkeypatch):
    monkeypatch.setattr(ranks, "_PIECE_BYTES", LIMIT)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    theirs, w = rng.normal(size=(7, 11)).astype("float32"), g.parameter("w", (7, 11))
    both = ranks.Ranks(SecondRank(theirs))
    both.broadcast([w])
    assert_array_equal(w.value, theirs)
    assert_array_equal(both.sum(theirs.ravel()), theirs.ravel() + 1)

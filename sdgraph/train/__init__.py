"""Training: the trainer, and the parts that its steps and its loops are made of."""

from sdgraph.train.loop.history import History
from sdgraph.train.trainer import Trainer

__all__ = ["History", "Trainer"]

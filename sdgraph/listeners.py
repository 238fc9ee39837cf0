"""Listeners, which `Trainer.fit` calls as it goes: early stopping, checkpoints and logs."""

from sdgraph.train.loop.listeners import *
from sdgraph.train.loop.listeners import __all__ as __all__

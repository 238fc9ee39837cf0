"""Listeners, which `Trainer.fit` calls as it goes: early stopping, checkpoints and logs."""

from sdgraph.train.listeners import *
from sdgraph.train.listeners import __all__ as __all__

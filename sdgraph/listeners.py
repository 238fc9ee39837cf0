"""Listeners, which `Trainer.fit` calls as it goes: early stopping, checkpoints and logs."""

from sdgraph.base.public_names import publish as _publish
from sdgraph.train.loop import listeners as _listeners

__all__ = _publish(__name__, _listeners)

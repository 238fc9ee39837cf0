"""PyTorch on the CPU: native code on the same cores, so a ceiling and not a peer."""

from functools import partial

import torch
from torch.nn import functional

from benchmarks.engines import Engine
from benchmarks.engines.eager import Eager, Model
from benchmarks.workloads import Arrays


class PyTorch(Eager):
    conv2d = staticmethod(functional.conv2d)
    max_pool2d = staticmethod(functional.max_pool2d)
    norm = staticmethod(lambda x, w, b: functional.layer_norm(x, w.shape, w, b))
    gelu = staticmethod(partial(functional.gelu, approximate="tanh"))
    embed = staticmethod(functional.embedding)
    attend = staticmethod(functional.scaled_dot_product_attention)
    cross_entropy = staticmethod(lambda logits, y: functional.cross_entropy(logits, y.long()))

    def run(self, model: Model, weights: Arrays, inputs: Arrays, wrt: str = "") -> Engine:
        arrays = (weights | inputs).items()
        tensors = {name: torch.tensor(x, requires_grad=name in wrt) for name, x in arrays}

        def call() -> list[object]:
            y = model(tensors)
            return [
                x.numpy()
                for x in (torch.autograd.grad(y, [tensors[n] for n in wrt]) if wrt else [y])
            ]

        return Engine(call)

    def train(self, model: Model, weights: Arrays, inputs: Arrays) -> Engine:
        parameters = {name: torch.tensor(x, requires_grad=True) for name, x in weights.items()}
        optimizer = torch.optim.Adam(parameters.values(), 1e-3)

        def call() -> list[object]:
            optimizer.zero_grad()
            loss = model(parameters | {name: torch.from_numpy(x) for name, x in inputs.items()})
            loss.backward()
            optimizer.step()
            return [loss.item()]

        return Engine(call)


def __getattr__(kind: str) -> object:
    return getattr(PyTorch(), kind)

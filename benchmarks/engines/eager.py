"""The workloads for libraries with PyTorch's tensor methods, written once for both of them."""

from collections.abc import Callable
from typing import Any

from benchmarks.engines import (
    Engine,
    channels_first,
    channels_last,
    depthwise_gradients,
    filters_first,
)
from benchmarks.workloads import Arrays

#: Takes the weights and inputs, as the library's tensors by name.
Model = Callable[[Arrays], Any]


class Eager:
    """A subclass says how its library runs, differentiates and trains, and names its functions."""

    conv2d: Callable[..., Any]
    max_pool2d: Callable[..., Any]
    norm: Callable[..., Any]
    gelu: Callable[..., Any]
    embed: Callable[..., Any]
    attend: Callable[..., Any]
    cross_entropy: Callable[..., Any]

    def run(self, model: Model, weights: Arrays, inputs: Arrays, wrt: str = "") -> Engine:
        """The model's result, or its gradients for the tensors whose one-letter names are `wrt`."""
        raise NotImplementedError

    def train(self, model: Model, weights: Arrays, inputs: Arrays) -> Engine:
        """One step of Adam on the model's loss."""
        raise NotImplementedError

    def matmul(self, weights: Arrays, inputs: Arrays) -> Engine:
        return self.run(lambda v: v["x"] @ v["w"], weights, inputs)

    def conv(self, weights: Arrays, inputs: Arrays) -> Engine:
        def model(v: Arrays) -> Any:
            return self.conv2d(v["x"], v["w"], v["b"], padding=1).relu()

        engine = self.run(model, *_for_images(weights, inputs))
        return Engine(engine.call, lambda results: [channels_last(results[0])])

    def layer_norm(self, weights: Arrays, inputs: Arrays) -> Engine:
        return self.run(lambda v: self.norm(v["x"], v["w"], v["b"]), weights, inputs)

    def depthwise_grad(self, weights: Arrays, inputs: Arrays) -> Engine:
        def model(v: Arrays) -> Any:
            return self.conv2d(v["x"], v["w"], padding=1, groups=64).square().mean()

        return Engine(
            self.run(model, *_for_images(weights, inputs), "xw").call, depthwise_gradients
        )

    def attention_grad(self, weights: Arrays, inputs: Arrays) -> Engine:
        def model(v: Arrays) -> Any:
            return self.attend(v["q"], v["k"], v["v"], is_causal=True).square().mean()

        return self.run(model, weights, inputs, "qkv")

    def mlp_step(self, weights: Arrays, inputs: Arrays) -> Engine:
        def model(v: Arrays) -> Any:
            h = v["x"] @ v["w0"] + v["b0"]
            for layer in range(1, len(weights) // 2):
                h = h.relu() @ v[f"w{layer}"] + v[f"b{layer}"]
            return self.cross_entropy(h, v["y"])

        return self.train(model, weights, inputs)

    def cnn_step(self, weights: Arrays, inputs: Arrays) -> Engine:
        def model(v: Arrays) -> Any:
            h = self.max_pool2d(self.conv2d(v["x"], v["w0"], v["b0"], padding=1).relu(), 2)
            h = self.conv2d(h, v["w1"], v["b1"], padding=1, groups=32).relu()
            h = self.conv2d(h, v["w2"], v["b2"], padding=1).relu()
            return self.cross_entropy(h.mean((2, 3)) @ v["w3"] + v["b3"], v["y"])

        return self.train(model, *_for_images(weights, inputs))

    def transformer_step(self, weights: Arrays, inputs: Arrays) -> Engine:
        def model(v: Arrays) -> Any:
            def dense(x: Any, name: str) -> Any:
                return x @ v[f"{name}.w"] + v[f"{name}.b"]

            def norm(x: Any, name: str) -> Any:
                return self.norm(x, v[f"{name}.w"], v[f"{name}.b"])

            h = self.embed(v["x"], v["tokens"]) + v["places"]
            for n in range(2):
                x = norm(h, f"attend{n}")
                heads = (dense(x, f"{p}{n}").reshape(8, 64, 4, 32).transpose(1, 2) for p in "qkv")
                mixed = self.attend(*heads, is_causal=True).transpose(1, 2)
                h = h + dense(mixed.reshape(h.shape), f"o{n}")
                h = h + dense(self.gelu(dense(norm(h, f"mix{n}"), f"up{n}")), f"down{n}")
            logits = dense(norm(h, "last"), "head")
            return self.cross_entropy(logits.reshape(-1, 256), v["y"].reshape(-1))

        return self.train(model, weights, inputs)


def _for_images(weights: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
    converted = {name: filters_first(weight) for name, weight in weights.items()}
    return converted, inputs | {"x": channels_first(inputs["x"])}

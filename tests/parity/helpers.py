"""Reads a PyTorch model's attention blocks, and runs ours on the same inputs."""

import pytest
import tensorflow as tf
import torch

both_paths = pytest.mark.parametrize("implementation", ["plain", "tiled"])


def record(model, modules, **inputs):
    """Runs the model, and returns each module's first input and first output."""
    seen = {}

    def hook(module, args, kwargs, output):
        output = output[0] if isinstance(output, tuple) else output
        seen[module] = (args[0] if args else kwargs["hidden_states"]).numpy(), output.numpy()

    for module in modules:
        module.register_forward_hook(hook, with_kwargs=True)
    with torch.no_grad():
        model(**inputs)
    return seen


def linear_weights(*linears):
    return [p.detach().numpy().T for linear in linears for p in linear.parameters()]


def loaded(layer, width, values):
    layer.build((None, None, width), (None, None, width))
    layer.set_weights([x.reshape(w.shape) for x, w in zip(values, layer.weights, strict=True)])
    return layer


def through_the_cache(layer, x, mask):
    cache, outputs = layer.init_cache(len(x), x.shape[1]), []
    for part in (slice(0, -3), slice(-3, -2), slice(-2, -1), slice(-1, None)):
        output, cache = layer.step(x[:, part], cache, mask[:, part])
        outputs.append(output)
    return tf.concat(outputs, axis=1)

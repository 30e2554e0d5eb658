"""PyTorch's fused attention, and cuDNN's under JAX. Tensors are (batch, heads, length, width)."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attention._backend.devices import device_of
from keras_attention._backend.modes import on_torch
from keras_attention._backend.tensors import Tensor, dtype_of


def is_available(query: Tensor, key: Tensor, value: Tensor, has_mask: bool, causal: bool) -> bool:
    if keras.config.is_flash_attention_enabled() is False:  # it is None until a user decides
        return False
    device, dtype = device_of(query), dtype_of(query)
    if on_torch():
        return device == "cpu" or (device == "cuda" and dtype != "float64")
    if has_mask or (device, dtype) != ("gpu", "bfloat16"):
        return False
    import jax

    try:
        jax.eval_shape(functools.partial(by_cudnn, causal=causal), query, key, value)
    except RuntimeError:  # there is no cuDNN, or it has no kernel for this width of a head
        return False
    # Before Ampere the shapes are accepted too, and the kernel then fails to compile.
    return float(jax.local_devices()[0].compute_capability) >= 8


def mix(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, causal: bool) -> Tensor:
    if not on_torch():
        return by_cudnn(query, key, value, causal)
    from torch.nn.functional import scaled_dot_product_attention

    key, value = (
        x if x.shape[1] == query.shape[1] else ops.repeat(x, query.shape[1] // x.shape[1], axis=1)
        for x in (key, value)
    )
    # Without a copy, a head's rows lie far apart in memory.
    query, key, value = (x.contiguous() for x in (query, key, value))
    return scaled_dot_product_attention(query, key, value, allowed, is_causal=causal, scale=1.0)


def by_cudnn(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """Not by Keras's function, which turns to a quadratic path in silence."""
    import jax

    by_length = [ops.swapaxes(x, 1, 2) for x in (query, key, value)]
    options: dict[str, Any] = {"scale": 1.0, "is_causal": causal, "implementation": "cudnn"}
    return ops.swapaxes(jax.nn.dot_product_attention(*by_length, **options), 1, 2)


def with_second_derivative(
    mix: Tensor, plain: Callable[..., Tensor], sources: tuple[Tensor, ...]
) -> Tensor:
    """A fused kernel has none. On PyTorch, a gradient that needs one is that of `plain`."""
    if not on_torch() or not mix.requires_grad:
        return mix
    return gradient_switch().apply(mix, plain, *sources)


@functools.cache
def gradient_switch() -> Any:
    import torch

    class Switch(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, mix: Tensor, plain: Any, *sources: Tensor) -> Tensor:
            context.plain = plain
            context.save_for_backward(*sources)
            return mix.view_as(mix)

        @staticmethod
        def backward(context: Any, upstream: Tensor) -> tuple[Any, ...]:
            if not torch.is_grad_enabled():
                return upstream, None, *(None for _ in context.saved_tensors)
            return None, None, *torch.func.vjp(context.plain, *context.saved_tensors)[1](upstream)

    return Switch

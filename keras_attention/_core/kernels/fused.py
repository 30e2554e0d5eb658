"""The fused kernels of PyTorch, and cuDNN's under JAX, with our rule for empty rows.

Each is used only where its source shows that it computes our equation in linear memory. So JAX's
takes no mask, which it would need as a whole matrix, and no TPU kernel is used.
"""

import functools
from typing import Any

import keras
from keras import ops

from keras_attention._backend.devices import device_of
from keras_attention._backend.modes import on_jax, on_torch
from keras_attention._backend.tensors import Tensor, constant, dtype_of
from keras_attention._core.masks import all_of
from keras_attention._core.problem import Plain, Problem


def fused_mix(problem: Problem, plain: Plain, is_large: bool) -> Tensor | None:
    """None if no kernel suits the problem or, if it `is_large`, would need a mask of all pairs."""
    query, key, value = problem.query, problem.key, problem.value
    modifiers = problem.modifiers
    if not (
        problem.score.is_dot_product
        and problem.dropout is None
        and all(modifier.only_hides for modifier in modifiers)
        and (query.shape[3], query.dtype) == (value.shape[3], value.dtype)
        and has_a_kernel(query)
    ):
        return None

    def reads(modifier: Any, axis: int) -> bool:
        return any(x.shape[axis] > 1 for x, _ in modifier.tensors())

    of_keys = [modifier for modifier in modifiers if reads(modifier, 3)]
    has_keys = all_of(*(x(None)[1] for x in modifiers if not reads(x, 3)))
    causal, allowed = len(of_keys) == 1 and of_keys[0].is_triangle, None
    if of_keys and not causal:
        if on_jax() or (is_large and any(reads(modifier, 2) for modifier in of_keys)):
            return None
        allowed = all_of(*(modifier(None)[1] for modifier in of_keys))
        reads_any = ops.any(allowed, axis=-1, keepdims=True)
        # An empty row reads everything, and then loses its mix.
        allowed, has_keys = allowed | ~reads_any, all_of(has_keys, reads_any)
    mix = (
        by_jax(query, key, value, causal)
        if on_jax()
        else by_torch(query, key, value, allowed, causal)
    )
    if mix is None:
        return None
    mix = mix if has_keys is None else ops.where(has_keys, mix, constant(0.0, mix))
    if on_jax() or not mix.requires_grad:
        return mix
    return twice_differentiable().apply(
        mix, lambda *x: plain(problem.with_sources(x))[0], query, key, value
    )


def has_a_kernel(query: Tensor) -> bool:
    if keras.config.is_flash_attention_enabled() is False:  # it is None until a user decides
        return False
    device, dtype = device_of(query), dtype_of(query)
    if on_jax():
        return device == "gpu" and dtype == "bfloat16"
    return on_torch() and (device == "cpu" or (device == "cuda" and dtype != "float64"))


def by_jax(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor | None:
    """Not by Keras's function, which turns to a quadratic path in silence."""
    import jax

    by_length = [ops.swapaxes(x, 1, 2) for x in (query, key, value)]
    try:
        mix = jax.nn.dot_product_attention(
            *by_length, scale=1.0, is_causal=causal, implementation="cudnn"
        )
    except RuntimeError:  # this GPU, or this width of a head, has no kernel
        return None
    return ops.swapaxes(mix, 1, 2)


def by_torch(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, causal: bool) -> Tensor:
    from torch.nn.functional import scaled_dot_product_attention

    key, value = (
        x if x.shape[1] == query.shape[1] else ops.repeat(x, query.shape[1] // x.shape[1], axis=1)
        for x in (key, value)
    )
    # Without a copy, a head's rows lie far apart in memory.
    query, key, value = (x.contiguous() for x in (query, key, value))
    return scaled_dot_product_attention(query, key, value, allowed, is_causal=causal, scale=1.0)


@functools.cache
def twice_differentiable() -> Any:
    """A fused kernel has no second derivative, so a gradient that needs one is the plain path's."""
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

"""`Stepper`, streams and `PromptCache` under another backend, in a process of their own."""

import sys

import keras
import numpy as np
from keras import ops

import keras_attention as ka
from tests.generation import grammar, models
from tests.helpers import normal

assert keras.backend.backend() == sys.argv[1]

model, x = models.signal_model(), normal(2, 9, 3)
stepper = ka.Stepper(model)
step, cache, outputs = stepper.step, stepper.init_cache(2, 4), []
if sys.argv[1] == "jax":
    import jax

    step = jax.jit(step)
for chunk in np.split(x, 3, axis=1):
    output, cache = step(chunk, cache)
    outputs.append(ops.convert_to_numpy(output))
np.testing.assert_allclose(np.hstack(outputs), ops.convert_to_numpy(model(x)), atol=1e-4)
assert models.AGAIN not in models.summary(stepper)[0].values()

x = models.embed(tokens := models.ids())
model = models.sharp(models.finish(tokens, ka.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)))
generator, kept = ka.Generator(model, None, pad_id=0), ka.PromptCache(9)
for prompt in ([[1, 5, 3]], [[1, 5, 4]]):
    ((expected, _),) = models.by_definition(model, np.array(prompt), None, 3)
    assert [int(ids[0]) for ids in generator.stream(prompt, 3, kept)] == expected
assert kept.reused == 2

# Each backend has operations of its own, from which a layer's steps are decided.
for seed in (0, 1, 6) if sys.argv[1] == "jax" else range(len(grammar.MIXING)):  # JAX compiles each
    grammar.check(seed)

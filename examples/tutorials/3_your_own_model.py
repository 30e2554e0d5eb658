# %% [markdown]
# # A model that you already have
#
# Nothing here is built on this package. We train a language model of Keras's own layers, and then
# look inside it, convert it, and generate from it.
#
# Run this file as a script, or open it as a notebook.

# %%
import string

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_attention as ka

keras.utils.set_random_seed(0)
EPOCHS = 3

# %% [markdown]
# ## Data
# Each text is six letters, a bar, and the same letters backwards: `qwerty|ytrewq`. The first half
# cannot be predicted. The second can, by looking back to the right place.

# %%
SYMBOLS = np.array(["<pad>", "|", *string.ascii_lowercase])
HALF = 6
letters = np.random.default_rng(0).integers(2, len(SYMBOLS), (6600, HALF), "int32")
texts = np.hstack([letters, np.ones((len(letters), 1), "int32"), letters[:, ::-1]])
test, train = texts[:200], texts[200:]

# %% [markdown]
# ## Plain Keras


# %%
class Embeddings(layers.Layer):
    """A vector for the token, plus one for its position."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = layers.Embedding(len(SYMBOLS), 32)
        self.positions = layers.Embedding(2 * HALF, 32)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.tokens(ids) + self.positions(ops.arange(ops.shape(ids)[1]))


ids = keras.Input((None,), dtype="int32", name="ids")
x = Embeddings()(ids)
for name in ("first", "second"):
    normed = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(3, 16, name=name)(normed, normed, use_causal_mask=True)
model = keras.Model(ids, layers.Dense(len(SYMBOLS))(layers.LayerNormalization()(x)))

loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.003), loss)
model.fit(train[:, :-1], train[:, 1:], batch_size=32, epochs=EPOCHS, verbose=2)

# %% [markdown]
# ## Its maps
# The model returns no weights, and need not. Pick a head, and point at a letter to see what it
# reads. From the bar on, some heads read the letter that comes next.

# %%
maps = ka.inspection.attention_maps(model, test[:1, :-1])
page = ka.plotting.view(maps, SYMBOLS[test[0, :-1]])
page.save("maps.html")
page

# %% [markdown]
# Weights say where a head looks, but not whether that matters. This is how much the loss on the
# second half rises without each head.

# %%
effects = ka.inspection.head_effects(
    model, test[:, :-1], lambda logits: loss(test[:, -HALF:], logits[:, -HALF:])
)
for name, rises in effects.items():
    print(name, rises.round(2))

# %% [markdown]
# ## Converting
# The copy has this package's attention, and so trains on long sequences in linear memory. It
# predicts what the original does.

# %%
converted = ka.convert(model)
difference = np.abs(converted(test[:, :-1]) - model(test[:, :-1])).max()
print(f"The logits differ by at most {difference:.0e}.")

# %% [markdown]
# ## Generating and saving
# `Generator` takes either model, and gives its attention a cache. The SavedModel loads with
# TensorFlow alone, without this package or the class above.

# %%
generator = ka.Generator(converted, end_id=None, pad_id=0)
prompts = test[:, : HALF + 1]
endings = generator(prompts, max_new_tokens=HALF).ids.numpy()
print("".join(SYMBOLS[prompts[0]]) + "".join(SYMBOLS[endings[0]]))
print(f"{np.mean(np.all(endings == test[:, -HALF:], axis=1)):.0%} of the endings are exact.")

generator.export("mirror", max_new_tokens=HALF)
mirror = tf.saved_model.load("mirror")
served = mirror.signatures["serving_default"](ids=tf.constant(prompts))
print("The SavedModel gives the same endings:", np.array_equal(served["ids"], endings))

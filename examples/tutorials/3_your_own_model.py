# %% [markdown]
# # A model that you already have
#
# This package also works on models that were built without it. In this tutorial you train a small
# language model that uses only Keras's own layers. You then view its attention weights, convert it
# to this package's layers, and generate text from it.
#
# Run this file as a script, or open it as a notebook.

# %%
import random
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
# is random. To predict the second half, the model must look back at the right letter.

# %%
HALF = 6
halves = ["".join(random.choices(string.ascii_lowercase, k=HALF)) for _ in range(6600)]
texts = [f"{x}|{x[::-1]}" for x in halves]
letters = layers.TextVectorization(standardize=None, split="character")
letters.adapt(texts)
test, train = letters(texts[:200]), letters(texts[200:])

# %% [markdown]
# ## A plain Keras model
# The model has two causal `keras.layers.MultiHeadAttention` layers, and learns to predict the next
# symbol. Nothing in this step uses `keras_attention`.


# %%
class Embeddings(layers.Layer):
    """A vector for the token, plus one for its position."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = layers.Embedding(letters.vocabulary_size(), 32)
        self.positions = layers.Embedding(2 * HALF, 32)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.tokens(ids) + self.positions(ops.arange(ops.shape(ids)[1]))


ids = keras.Input((None,), dtype="int32", name="ids")
x = Embeddings()(ids)
for name in ("first", "second"):
    normed = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(3, 16, name=name)(normed, normed, use_causal_mask=True)
model = keras.Model(ids, layers.Dense(letters.vocabulary_size())(layers.LayerNormalization()(x)))

loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.003), loss)
model.fit(train[:, :-1], train[:, 1:], batch_size=32, epochs=EPOCHS, verbose=2)

# %% [markdown]
# ## Viewing the attention weights
# `attention_maps` collects the weights of every attention layer, even though the model does not
# return them. `view` turns them into an interactive page, which this code saves as `maps.html`.
#
# On that page, click a head, and point at a letter to see which letters it attends to. From the bar
# onwards, some heads look back at the letter that the model must write next.

# %%
maps = ka.inspection.attention_maps(model, test[:1, :-1])
page = ka.plotting.view(maps, list(texts[0][:-1]))
page.save("maps.html")
page

# %% [markdown]
# The weights show where a head looks, but not whether the model needs that head. `head_effects`
# turns off one head at a time, and reports how much the loss rises. Here we measure the loss on the
# second half of the text.

# %%
effects = ka.inspection.head_effects(
    model, test[:, :-1], lambda logits: loss(test[:, -HALF:], logits[:, -HALF:])
)
for name, rises in effects.items():
    print(name, rises.round(2))

# %% [markdown]
# ## Converting
# `convert` returns a copy of the model that uses this package's attention layers. The copy makes
# the same predictions. When it trains on long sequences, its memory grows only linearly with their
# length.

# %%
converted = ka.convert(model)
difference = np.abs(converted(test[:, :-1]) - model(test[:, :-1])).max()
print(f"The logits differ by at most {difference:.0e}.")

# %% [markdown]
# ## Generating and saving
# `Generator` continues a prompt, and caches keys and values so that it computes each position once.
# It accepts the original model as well as the converted one. Our texts have no start or end token.
#
# `export` writes a SavedModel. Loading it needs only TensorFlow, and neither this package nor the
# `Embeddings` class above.

# %%
generator = ka.Generator(converted, tokenizer=letters, start_id=None, end_id=None)
prompts, right = [f"{x}|" for x in halves[:200]], [x[::-1] for x in halves[:200]]
endings = generator(prompts, max_new_tokens=HALF)
print(prompts[0] + endings[0])
print(f"{np.mean(np.array(endings) == right):.0%} of the endings are exact.")

generator.export("mirror", max_new_tokens=HALF)
mirror = tf.saved_model.load("mirror")
served = mirror.serve(prompts)["text"].numpy()
print("The SavedModel gives the same endings:", [x.decode() for x in served] == endings)

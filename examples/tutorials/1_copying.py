# %% [markdown]
# # Copying, through one vector and with attention
#
# An encoder reads a string of letters, and a decoder must write it again. If all that passes
# between them is the encoder's last state, long strings do not fit. Attention keeps a state for
# every letter, and lets each step of the decoder choose which to read.
#
# Run this file as a script, or open it as a notebook. It needs the `plot` extra.

# %%
import string

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_attention as ka

keras.utils.set_random_seed(0)
EPOCHS = 3
SCALE = True  # divides the scores by √units. Try False, or "learned"

# %% [markdown]
# ## Data
# The decoder's input is the answer after a start token, and its label is the answer before an end
# token. So at each position it learns the next letter from the earlier ones.

# %%
SYMBOLS = np.array(["<pad>", "<s>", "</s>", *string.ascii_lowercase])
START, END, LENGTH = 1, 2, 12
strings = np.random.default_rng(0).integers(3, len(SYMBOLS), (13_000, LENGTH), "int32")
test, train = strings[:200], strings[200:]
answers = np.pad(train, ((0, 0), (1, 1)), constant_values=((0, 0), (START, END)))

# %% [markdown]
# ## Two models
# They differ in the decoder alone. A plain `GRU` starts from the encoder's last state, and has
# nothing else to go by. `AttentionRNN` also reads all the encoder's states, its memory, at each
# step.


# %%
def trained(attention: ka.AttentionBase | None) -> keras.Model:
    source = keras.Input((None,), dtype="int32", name="source")
    target = keras.Input((None,), dtype="int32", name="target")
    embed = layers.Embedding(len(SYMBOLS), 32)
    memory, state = layers.GRU(64, return_sequences=True, return_state=True)(embed(source))
    if attention is None:
        decoded = layers.GRU(64, return_sequences=True)(embed(target), initial_state=state)
    else:
        decoder = ka.AttentionRNN(layers.GRUCell(64), attention, name="decoder")
        decoded = decoder(embed(target), memory, initial_state=[state])
    model = keras.Model([source, target], layers.Dense(len(SYMBOLS))(decoded))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # On a GPU, a GRU uses cuDNN, which XLA cannot compile. Keras then warns, and does without XLA.
    model.compile(keras.optimizers.Adam(0.01, global_clipnorm=1.0), loss, jit_compile=True)
    model.fit([train, answers[:, :-1]], answers[:, 1:], batch_size=32, epochs=EPOCHS, verbose=2)
    return model


through_one_vector = trained(None)
with_attention = trained(ka.BahdanauAttention(32, scale=SCALE))

# %% [markdown]
# ## Generating
# In training the decoder was shown the right letters so far. Now it must go on from its own.
# `Generator` does that with the very model that was trained, given a column of start tokens.

# %%
starts = np.full((len(test), 1), START, "int32")
for name, model in (("one vector", through_one_vector), ("attention", with_attention)):
    generator = ka.Generator(model, end_id=END)
    copies = generator([test, starts], max_new_tokens=LENGTH).ids.numpy()
    print(f"With {name}, {np.mean(np.all(copies == test, axis=1)):.0%} of the copies are exact.")
    print("  ", "".join(SYMBOLS[test[0]]), "->", "".join(SYMBOLS[copies[0]]))

# %% [markdown]
# ## Where it looked
# Each row is one step of the decoder, and shows how much it read of each letter. No one told the
# model to follow the diagonal.

# %%
so_far = np.hstack([starts, copies[:, :-1]])
maps = ka.inspection.attention_maps(with_attention, [test[:1], so_far[:1]])
picture = ka.plotting.plot_alignment(maps["decoder"][0], SYMBOLS[test[0]], SYMBOLS[copies[0]])
picture.figure.savefig("copying.png")
picture

# %% [markdown]
# ## Saving
# The SavedModel holds the whole search, and loads with TensorFlow alone.

# %%
generator.export("copier", max_new_tokens=LENGTH)
copier = tf.saved_model.load("copier")
served = copier.signatures["serving_default"](source=tf.constant(test), target=tf.constant(starts))
print("The SavedModel gives the same copies:", np.array_equal(served["ids"], copies))

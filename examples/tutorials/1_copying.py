# %% [markdown]
# # Copying, through one vector and with attention
#
# In this tutorial you train two models to copy a string of letters, and see what attention adds.
#
# An encoder reads the string, and a decoder must write it again. In the first model, the decoder
# gets only the encoder's last state, and a long string does not fit in that one vector. In the
# second model, attention lets the decoder read the encoder's state at any letter.
#
# Run this file as a script, or open it as a notebook. It needs this package's `plot` extra.

# %%
import string

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_attention as ka

keras.utils.set_random_seed(0)
EPOCHS = 3
SCALE = True  # True divides the attention scores by √units. Try False, or "learned".

# %% [markdown]
# ## Data
# Each example is 12 random letters. The decoder is trained by teacher forcing: at each position it
# sees the correct letters so far, and predicts the next one. For the string `abc`, its input would
# be `<s> a b c`, and its labels `a b c </s>`.

# %%
SYMBOLS = np.array(["<pad>", "<s>", "</s>", *string.ascii_lowercase])
START, END, LENGTH = 1, 2, 12
strings = np.random.default_rng(0).integers(3, len(SYMBOLS), (13_000, LENGTH), "int32")
test, train = strings[:200], strings[200:]
answers = np.pad(train, ((0, 0), (1, 1)), constant_values=((0, 0), (START, END)))

# %% [markdown]
# ## Two models
# The models differ only in the decoder. The first decoder is a plain `GRU` that starts from the
# encoder's last state. The second is an `AttentionRNN`, which wraps a GRU cell. At each step, it
# also attends to the sequence of all the encoder's states, which is called the memory.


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
    # On a GPU, a GRU uses cuDNN, which XLA cannot compile. Keras then warns and turns XLA off.
    model.compile(keras.optimizers.Adam(0.01, global_clipnorm=1.0), loss, jit_compile=True)
    model.fit([train, answers[:, :-1]], answers[:, 1:], batch_size=32, epochs=EPOCHS, verbose=2)
    return model


through_one_vector = trained(None)
with_attention = trained(ka.BahdanauAttention(32, scale=SCALE))

# %% [markdown]
# ## Generating
# In training, the decoder saw the correct letters so far. To copy a new string, it must read its
# own earlier outputs instead. `Generator` runs that loop on the trained model, so you need no
# separate model for inference. Give it the source strings, and a start token for each one.

# %%
starts = np.full((len(test), 1), START, "int32")
for name, model in (("one vector", through_one_vector), ("attention", with_attention)):
    generator = ka.Generator(model, end_id=END, pad_id=None)
    copies = generator([test, starts], max_new_tokens=LENGTH).ids.numpy()
    print(f"With {name}, {np.mean(np.all(copies == test, axis=1)):.0%} of the copies are exact.")
    print("  ", "".join(SYMBOLS[test[0]]), "->", "".join(SYMBOLS[copies[0]]))

# %% [markdown]
# ## Where the model looked
# `attention_maps` returns the attention weights for an input. In the picture, each row is one step
# of the decoder, and each column is one source letter. The weights follow the diagonal: the model
# has learned by itself to look at the letter that it is copying.

# %%
so_far = np.hstack([starts, copies[:, :-1]])
maps = ka.inspection.attention_maps(with_attention, [test[:1], so_far[:1]])
picture = ka.plotting.plot_alignment(maps["decoder"][0], SYMBOLS[test[0]], SYMBOLS[copies[0]])
picture.figure.savefig("copying.png")
picture

# %% [markdown]
# ## Saving
# `export` writes a SavedModel that contains the model and the decoding loop. Loading it needs only
# TensorFlow, and not this package.

# %%
generator.export("copier", max_new_tokens=LENGTH)
copier = tf.saved_model.load("copier")
served = copier.signatures["serving_default"](source=tf.constant(test), target=tf.constant(starts))
print("The SavedModel gives the same copies:", np.array_equal(served["ids"], copies))

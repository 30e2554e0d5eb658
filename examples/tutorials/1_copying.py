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
import random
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
# sees the correct letters so far, and predicts the next one. `<` starts a string and `>` ends it.
# So for the string `abc`, the decoder's input would be `<abc`, and its labels `abc>`.

# %%
strings = ["".join(random.choices(string.ascii_lowercase, k=12)) for _ in range(13_000)]
test, train = strings[:200], strings[200:]
letters = layers.TextVectorization(standardize=None, split="character")
letters.adapt([string.ascii_lowercase + "<>"])
shown, labels = letters([f"<{x}" for x in train]), letters([f"{x}>" for x in train])

# %% [markdown]
# ## Two models
# The models differ only in the decoder. The first decoder is a plain `GRU` that starts from the
# encoder's last state. The second is an `AttentionRNN`, which wraps a GRU cell. At each step, it
# also attends to the sequence of all the encoder's states, which is called the memory.


# %%
def trained(attention: ka.AttentionBase | None) -> keras.Model:
    source = keras.Input((None,), dtype="int32", name="source")
    target = keras.Input((None,), dtype="int32", name="target")
    embed = layers.Embedding(letters.vocabulary_size(), 32)
    memory, state = layers.GRU(64, return_sequences=True, return_state=True)(embed(source))
    if attention is None:
        decoded = layers.GRU(64, return_sequences=True)(embed(target), initial_state=state)
    else:
        decoder = ka.AttentionRNN(layers.GRUCell(64), attention, name="decoder")
        decoded = decoder(embed(target), memory, initial_state=[state])
    model = keras.Model([source, target], layers.Dense(letters.vocabulary_size())(decoded))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # On a GPU, a GRU uses cuDNN, which XLA cannot compile. Keras then warns and turns XLA off.
    model.compile(keras.optimizers.Adam(0.01, global_clipnorm=1.0), loss, jit_compile=True)
    model.fit([letters(train), shown], labels, epochs=EPOCHS, verbose=2)
    return model


through_one_vector = trained(None)
with_attention = trained(ka.BahdanauAttention(32, scale=SCALE))

# %% [markdown]
# ## Generating
# In training, the decoder saw the correct letters so far. To copy a new string, it must read its
# own earlier outputs instead. `Generator` runs that loop on the trained model, so you need no
# separate model for inference. Given the tokenizer, it takes and returns strings.

# %%
for name, model in (("one vector", through_one_vector), ("attention", with_attention)):
    generator = ka.Generator(model, tokenizer=letters, start_id="<", end_id=">")
    copies = generator(test, max_new_tokens=12)
    print(f"With {name}, {np.mean(np.array(copies) == test):.0%} of the copies are exact.")
    print("  ", test[0], "->", copies[0])

# %% [markdown]
# ## Where the model looked
# The generator can also return the attention weights. In the picture, each row is one step of the
# decoder, and each column is one source letter. The weights follow the diagonal: the model has
# learned by itself to look at the letter that it is copying.

# %%
_, maps = generator(test[0], max_new_tokens=12, return_attention_scores=True)
picture = ka.plotting.plot_alignment(maps["decoder"][0])
picture.figure.savefig("copying.png")
picture

# %% [markdown]
# ## Saving
# `export` writes a SavedModel that contains the vocabulary, the model and the decoding loop.
# Loading it needs only TensorFlow, and not this package.

# %%
generator.export("copier", max_new_tokens=12)
copier = tf.saved_model.load("copier")
served = copier.serve(test)["text"].numpy()
print("The SavedModel gives the same copies:", [x.decode() for x in served] == copies)

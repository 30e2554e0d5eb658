# %% [markdown]
# # A small Transformer, from strings to strings
#
# In this tutorial you build a Transformer from `TransformerBlock`, and train it to translate
# simple English into French. You then export it as a SavedModel that takes and returns strings.
#
# The model cannot translate word for word: "the green cow" becomes "la vache verte". The colour
# moves after the noun, and both the colour and the article must match the noun's gender.
#
# Run this file as a script, or open it as a notebook. It needs this package's `plot` extra.

# %%
import itertools
import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_attention as ka

keras.utils.set_random_seed(0)
EPOCHS = 3
WIDTH = 48

# %% [markdown]
# ## Data
# Every sentence has a subject, a verb and an object. We hold out 200 sentences for testing. Two
# `TextVectorization` layers turn words into ids: `read` for English, and `write` for French.
#
# The decoder's input begins with `<s>`, and its labels end with `</s>`. Both have the same length,
# so their padding is at the same places, and Keras's loss counts only the real words.

# %%
MASCULINE = {"dog": "chien", "cat": "chat", "horse": "cheval", "wolf": "loup"}
FEMININE = {"cow": "vache", "goat": "chèvre", "mouse": "souris", "hen": "poule"}
COLOURS = {"green": "vert", "black": "noir", "blue": "bleu", "grey": "gris"}
VERBS = {"sees": "voit", "follows": "suit", "finds": "trouve", "hides": "cache"}

phrases = []
for nouns, article, ending in ((MASCULINE, "le", ""), (FEMININE, "la", "e")):
    for noun, nom in nouns.items():
        phrases.append((f"the {noun}", f"{article} {nom}"))
        for colour, couleur in COLOURS.items():
            phrases.append((f"the {colour} {noun}", f"{article} {nom} {couleur}{ending}"))
sentences = list(itertools.product(phrases, VERBS.items(), phrases))
random.shuffle(sentences)
english, french = ([" ".join(part[side] for part in x) for x in sentences] for side in (0, 1))

read, write = (layers.TextVectorization(standardize=None) for _ in range(2))
read.adapt(english)
write.adapt([*french, "<s> </s>"])
shown = write([f"<s> {x}" for x in french[200:]])
labels = write([f"{x} </s>" for x in french[200:]])

# %% [markdown]
# ## The model
# A block wraps its attention in norms and residual connections, and adds a feed-forward network.
# The decoder's block also has a cross-attention layer, which reads the encoder's output. That block
# is causal: it hides later words, so that a position cannot see the word that it must predict.
#
# Id 0 is padding. With `mask_zero=True`, Keras passes the padding mask to every layer.
# `SinusoidalPositions` tells the model the order of the words.

# %%
source = keras.Input((None,), dtype="int32", name="source")
x = layers.Embedding(read.vocabulary_size(), WIDTH, mask_zero=True)(source)
x = ka.SinusoidalPositions()(x)
memory = ka.TransformerBlock(ka.MultiHeadAttention(4), name="encoder")(x)

target = keras.Input((None,), dtype="int32", name="target")
y = layers.Embedding(write.vocabulary_size(), WIDTH, mask_zero=True)(target)
y = ka.SinusoidalPositions()(y)
cross = ka.MultiHeadAttention(4)
y = ka.TransformerBlock(ka.MultiHeadAttention(4), cross_attention=cross, name="decoder")(y, memory)
model = keras.Model([source, target], layers.Dense(write.vocabulary_size())(y))

loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.003), loss, jit_compile=True)
model.fit([read(english[200:]), shown], labels, batch_size=31, epochs=EPOCHS, verbose=2)

# %% [markdown]
# ## From strings to strings
# `Generator` translates with beam search. It detects that the encoder needs to run only once, and
# that the decoder can cache its keys and values. `summary` prints what it found for each layer.
#
# `export` then writes a SavedModel that contains the model, the search and both vocabularies.

# %%
generator = ka.Generator(
    model, tokenizer=read, target_tokenizer=write, start_id="<s>", end_id="</s>", beam_size=2
)
generator.summary()
generator.export("translator", max_new_tokens=10)
translator = tf.saved_model.load("translator")
translations = [text.decode() for text in translator.serve(english[:200])["text"].numpy()]
print(f"{np.mean(np.array(translations) == french[:200]):.0%} of new sentences are exactly right.")

# %% [markdown]
# ## Where the model looked
# The picture shows the weights of each cross-attention head for one sentence. The columns are the
# English words, and the rows are the French words that the model wrote.

# %%
question = max(english[:200], key=len)
answer, maps = generator(question, max_new_tokens=10, return_attention_scores=True)
print(question, "->", answer)
picture = ka.plotting.plot_heads(maps["decoder/cross"][0])
picture.savefig("translating.png")
picture

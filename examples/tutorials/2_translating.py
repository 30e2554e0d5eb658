# %% [markdown]
# # A small Transformer, from strings to strings
#
# In this tutorial you build a Transformer from `MultiHeadAttention`, and train it to translate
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
START, END = write("<s> </s>").numpy().tolist()
sources, targets = read(english[200:]), write([f"<s> {x} </s>" for x in french[200:]])

# %% [markdown]
# ## The model
# The encoder has one self-attention layer. The decoder has a causal self-attention layer, and then
# a cross-attention layer that reads the encoder's output. After each attention layer, `block` adds
# the usual residual connections, normalization and feed-forward network.
#
# Id 0 is padding. With `mask_zero=True`, Keras passes the padding mask to every attention layer.
# `rotary_base` turns on rotary position embeddings, which tell self-attention the word order.


# %%
def block(x: keras.KerasTensor, update: keras.KerasTensor) -> keras.KerasTensor:
    x = layers.LayerNormalization()(layers.Add()([x, update]))
    thought = layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, "relu")(x))
    return layers.LayerNormalization()(layers.Add()([x, thought]))


source = keras.Input((None,), dtype="int32", name="source")
x = layers.Embedding(read.vocabulary_size(), WIDTH, mask_zero=True)(source)
memory = block(x, ka.MultiHeadAttention(4, 12, rotary_base=100.0, name="encoder")(x, x))

target = keras.Input((None,), dtype="int32", name="target")
y = layers.Embedding(write.vocabulary_size(), WIDTH, mask_zero=True)(target)
# The causal mask hides later words, so that a position cannot see the word that it must predict.
decoder = ka.MultiHeadAttention(4, 12, rotary_base=100.0, name="decoder")
y = block(y, decoder(y, y, use_causal_mask=True))
y = block(y, ka.MultiHeadAttention(4, 12, name="cross")(y, memory))
model = keras.Model([source, target], layers.Dense(write.vocabulary_size())(y))

loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.003), loss, jit_compile=True)
model.fit([sources, targets[:, :-1]], targets[:, 1:], batch_size=31, epochs=EPOCHS, verbose=2)

# %% [markdown]
# ## From strings to strings
# `Generator` translates with beam search. It detects that the encoder needs to run only once, and
# that the decoder can cache its keys and values. `summary` prints what it found for each layer.
#
# `export_generator` then writes a SavedModel that contains the model, the search and both
# vocabularies.

# %%
generator = ka.Generator(model, end_id=END, beam_size=2)
generator.summary()


def translate(ids: tf.Tensor) -> ka.SearchResult:
    return generator([ids, tf.fill((tf.shape(ids)[0], 1), START)], max_new_tokens=10)


ka.text.export_generator("translator", model, read, translate, target_tokenizer=write)
translator = tf.saved_model.load("translator")
found = translator.signatures["serving_default"](text=tf.constant(english[:200]))
translations = [text.decode() for text in found["text"].numpy()]
print(f"{np.mean(np.array(translations) == french[:200]):.0%} of new sentences are exactly right.")

# %% [markdown]
# ## Where the model looked
# The picture shows the weights of each cross-attention head for one sentence. The columns are the
# English words, and the rows are the French words that the model wrote.

# %%
longest = max(range(200), key=lambda i: len(english[i]))
question, answer = english[longest], translations[longest]
print(question, "->", answer)
maps = ka.inspection.attention_maps(model, [read([question]), write([f"<s> {answer}"])])
picture = ka.plotting.plot_heads(maps["cross"][0], question.split(), [*answer.split(), "</s>"])
picture.savefig("translating.png")
picture

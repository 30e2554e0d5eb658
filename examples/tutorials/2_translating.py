# %% [markdown]
# # A small Transformer, from strings to strings
#
# This trains an encoder and a decoder of `MultiHeadAttention` to translate a toy English into
# French. Word for word will not do: a colour follows its noun in French, and both it and the
# article agree with that noun.
#
# Run this file as a script, or open it as a notebook. It needs the `plot` extra.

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
# Every sentence is a subject, a verb and an object. 200 of them are kept out of training.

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
# A block adds what attention read to its input. Id 0 pads, and its mask travels from the embeddings
# to every attention layer. Rotary positions give self-attention the order of the words.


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
# The causal mask keeps each position from the words that it is to predict.
decoder = ka.MultiHeadAttention(4, 12, rotary_base=100.0, name="decoder")
y = block(y, decoder(y, y, use_causal_mask=True))
y = block(y, ka.MultiHeadAttention(4, 12, name="cross")(y, memory))
model = keras.Model([source, target], layers.Dense(write.vocabulary_size())(y))

loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.003), loss, jit_compile=True)
model.fit([sources, targets[:, :-1]], targets[:, 1:], batch_size=31, epochs=EPOCHS, verbose=2)

# %% [markdown]
# ## From strings to strings
# `Generator` finds out for itself that the encoder can run once, and that the decoder can keep a
# cache. The SavedModel holds that search and both vocabularies.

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
# ## Where it looked
# Each head of the cross-attention, with the English across and the French that it wrote down.

# %%
longest = max(range(200), key=lambda i: len(english[i]))
question, answer = english[longest], translations[longest]
print(question, "->", answer)
maps = ka.inspection.attention_maps(model, [read([question]), write([f"<s> {answer}"])])
picture = ka.plotting.plot_heads(maps["cross"][0], question.split(), [*answer.split(), "</s>"])
picture.savefig("translating.png")
picture

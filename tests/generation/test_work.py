"""What a call leaves out, or does only once, for speed. The text must stay the whole model's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_attention as ka
from keras_attention._backend import few_rows
from keras_attention._base import cache
from keras_attention._core.kernels import filled
from keras_attention._generation import decoder
from keras_attention._hooks.patching import intercepting
from tests.generation import models
from tests.generation.models import PROMPTS, VOCABULARY, assert_same, by_definition, sharp
from tests.helpers import assert_close, normal


def tied(dtype=None, attention=ka.MultiHeadAttention):
    words = layers.Embedding(VOCABULARY, 8, name="words", dtype=dtype)
    x = words(tokens := models.ids())
    x += attention(2, 4, name="attention", dtype=dtype)(x, x, use_causal_mask=True)
    x = layers.Dense(8, name="dense", dtype=dtype)(x)
    return sharp(keras.Model(tokens, Readout(words, dtype=dtype)(x)))


class Readout(layers.Layer):
    """A user's own tied output."""

    def __init__(self, words, **kwargs):
        super().__init__(**kwargs)
        self.words = words

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.words.embeddings))


def on_weights_alone(body):
    """The operations in a loop's body that read only constants, and a matrix from outside it."""
    outside = {id(x): x for x in body.internal_captures}
    constant, found = set(outside), []
    for op in body.get_operations():
        if op.type != "Placeholder" and all(id(x) in constant for x in op.inputs):
            constant.update(map(id, op.outputs))
            read = [x for x in op.inputs if id(x) in outside and x.dtype != tf.int32]
            found += [op.name for x in read if x.dtype == tf.resource or x.shape.rank > 1]
    return found


CHANGING = {"LoRA": "lora_kernel_b", "mixed_bfloat16": "kernel", "int4": "kernel_scale"}


@pytest.mark.parametrize("kind", CHANGING)
def test_the_loop_does_no_work_on_weights_alone_and_follows_new_weights(kind):
    model, bodies = tied(kind if "mixed" in kind else None), []
    dense = model.get_layer("dense")
    if kind == "LoRA":
        dense.enable_lora(2)
    elif kind == "int4":
        if not hasattr(keras.quantizers, "pack_int4"):
            pytest.skip("This version of Keras lacks int4.")
        dense.quantize("int4")
    generator, call = ka.Generator(model, None, pad_id=0), model.layers[-1].call

    def noting_the_graph(x):
        bodies.append(tf.compat.v1.get_default_graph())
        return call(x)

    model.layers[-1].call = noting_the_graph
    texts = []
    for _ in range(2):
        texts.append(result := generator(PROMPTS[:1], 3))
        log_probs = tf.nn.log_softmax(tf.cast(model(np.c_[PROMPTS[:1], result.ids]), tf.float32))
        expected = log_probs.numpy()[0, range(3, 6), result.ids[0]].sum()
        assert_close(result.scores[0], expected, 1e-4 if kind == "LoRA" else 0.1)
        changing = getattr(dense, CHANGING[kind])
        changing.assign(3 * normal(*changing.shape))
    assert abs(texts[0].scores - texts[1].scores) > 0.01
    (body,) = [x for x in bodies if "while_body" in getattr(x, "name", "")]
    assert on_weights_alone(body) == []


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_products_of_few_rows_equal_the_plain_ones(count, dtype, monkeypatch):
    monkeypatch.setattr(few_rows, "LEAST_WEIGHTS", 1)
    monkeypatch.setattr(few_rows, "LEAST_SLICE", 4)
    x, matrix = ((9 * normal(*shape)).astype(dtype) for shape in ((count, 1, 96), (96, 7)))

    @tf.function(jit_compile=True, autograph=False)
    def products(x, matrix, table):
        with few_rows.products_of_few_rows(intercepting):
            transposed = keras.ops.transpose(table)
            return [keras.ops.matmul(*pair) for pair in ((x, matrix), (x[:, 0], transposed))]

    expected = x.astype(float) @ matrix
    assert_close(products(x, matrix, matrix.T.copy()), [expected, expected[:, 0]], 1e-3)
    graph = products.get_concrete_function(x, matrix, matrix.T.copy()).graph
    kinds = {op.type for op in graph.get_operations()}
    assert ("Pad" if dtype == "int8" else "XlaOptimizationBarrier") in kinds
    assert ("Sum" in kinds) == ((count, dtype) == (1, "float32"))


@pytest.mark.parametrize(
    ("most_weights", "copies"),
    [(2**28, True), (9, False)],
)
def test_a_long_call_on_a_batch_transposes_a_small_model_s_kernels_once(
    most_weights, copies, monkeypatch
):
    monkeypatch.setattr(few_rows, "LEAST_WEIGHTS", 1)
    monkeypatch.setattr(few_rows, "MOST_COPIED_WEIGHTS", most_weights)
    model, left, multiply = tied(), [], few_rows.with_matrix_on_the_left
    monkeypatch.setattr(
        few_rows, "with_matrix_on_the_left", lambda *args: left.append(args[2]) or multiply(*args)
    )
    generator, kernel = ka.Generator(model, None, pad_id=None), model.get_layer("dense").kernel
    prompts = np.arange(1, 7).reshape(3, 2)
    for _ in range(2):
        result = generator(prompts, 40)
        log_probs = tf.nn.log_softmax(model(np.c_[prompts, result.ids]))[:, 1:-1].numpy()
        assert_close(result.scores, log_probs.max(-1).sum(-1), 1e-3)
        kernel.assign(normal(*kernel.shape))
    kernels = [x for x in left if x.shape == kernel.shape]
    assert len(kernels) == (5 if copies else 0)  # the attention's four, and that of `dense`
    assert not any("while_body" in x.graph.name for x in kernels)


@pytest.mark.parametrize(
    ("attention", "beams"), [(ka.MultiHeadAttention, 2), (layers.MultiHeadAttention, 1)]
)
def test_without_xla_a_cache_grows_with_the_text(attention, beams, monkeypatch):
    monkeypatch.setattr(decoder, "MORE_ROOM", 3)
    model, slots, write = tied(attention=attention), [], cache.write
    generator = ka.Generator(model, None, pad_id=0, beam_size=beams)
    expected = generator(PROMPTS, 8)  # under XLA, with a cache of one size

    def counting(old, *args):
        if tf.is_symbolic_tensor(old.key):
            tf.numpy_function(lambda n: slots.append(int(n)), [tf.shape(old.key)[2]], [])
        return write(old, *args)

    monkeypatch.setattr(cache, "write", counting)
    signature = [tf.TensorSpec((None, None), tf.int32)]
    search = tf.function(lambda x: generator(x, 8), signature, autograph=False)
    assert_close(search(PROMPTS), expected)
    assert sorted(slots) == [6, 6, 6, 9, 9, 9, 11, 11]  # the longest prompt has 4 tokens


def test_only_the_logits_of_new_tokens_are_computed():
    model, lengths = sharp(models.ours()), []
    expected = by_definition(model, PROMPTS, None, 5)
    generator, head = ka.Generator(model, None), model.get_layer("head")
    call = head.call
    head.call = lambda x, **kwargs: lengths.append(x.shape[1]) or call(x)
    assert_same(generator(PROMPTS, 5), expected)
    assert set(lengths) == {1}


def test_keras_s_attention_reads_the_filled_part_of_its_cache(monkeypatch):
    ends, up_to = [], filled.up_to
    monkeypatch.setattr(filled, "BLOCK", 4)
    monkeypatch.setattr(filled, "up_to", lambda *args: ends.append(1) or up_to(*args))
    model = tied(attention=layers.MultiHeadAttention)
    result = ka.Generator(model, None, pad_id=0)(PROMPTS, 25)
    assert_same(result, by_definition(model, PROMPTS, None, 25))
    assert ends


def test_beams_stop_once_the_wanted_ones_are_final():
    """The end is likely at once, and after any other token it never comes."""
    table = np.zeros((4, 4), "float32")
    table[1, 2], table[[0, 3], 2] = 9, -99
    tokens, steps = models.ids(), []
    model = keras.Model(tokens, layers.Embedding(4, 4, weights=[table])(tokens))

    def counting(logits, ids, lengths):
        counted = tf.numpy_function(lambda x: steps.append(1) or x, [logits], logits.dtype)
        return tf.reshape(counted, tf.shape(logits))

    generator = ka.Generator(model, 2, pad_id=None, beam_size=2, logits_fn=counting)
    search = tf.function(generator.__call__, autograph=False)
    best = search(tf.constant([[1]]), 9)
    assert len(steps) == 1
    both = search(tf.constant([[1]]), 9, num_results=2)
    assert len(steps) > 3
    assert_close(best, [x[:, 0] for x in both])

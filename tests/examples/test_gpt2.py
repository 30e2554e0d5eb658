"""GPT-2's wiring with random weights. `make parity` checks it with real ones."""

import numpy as np
import tensorflow as tf

from ka_examples.models import gpt2
from tests.helpers import padding, randomize

CONFIG = {
    "n_embd": 8,
    "n_head": 2,
    "n_layer": 2,
    "n_positions": 16,
    "vocab_size": 50,
    "layer_norm_epsilon": 1e-5,
}


def test_cached_left_padded_generation_equals_recomputing_each_prompt_alone():
    model = randomize(gpt2.build(CONFIG))
    ids, mask = np.array([[7, 8, 9], [0, 0, 5]], "int32"), padding([3, 1], 3)[:, ::-1]
    result = gpt2.generate(model, tf.constant(ids), tf.constant(mask), 49, 4)
    for row in range(2):
        tokens, score = ids[row][mask[row]].tolist(), 0.0
        for _ in range(result.lengths[row]):
            logits = model((np.array([tokens]), np.ones((1, len(tokens)), bool)))[0, -1]
            tokens.append(np.argmax(logits))
            score += np.max(tf.nn.log_softmax(logits))
        assert tokens[mask[row].sum() :] == result.ids[row, : result.lengths[row]].numpy().tolist()
        np.testing.assert_allclose(result.scores[row], score, rtol=1e-4)

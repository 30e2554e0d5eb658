"""What test_text.py runs in a process of its own, whose limits the kernel enforces."""

import resource
import signal
from pathlib import Path

import pytest
import tensorflow as tf

import keras_attention as ka

VOCABULARY = 5000
tokenizer = ka.text.Tokenizer.learn(["the cat sleeps"], 300)


def generate(source):
    def step(ids, state, constants):
        return 9 * tf.one_hot(0 * ids + tokenizer.end_id, VOCABULARY), state

    return ka.beam_search(step, None, source[:, 0], tokenizer.end_id, 1, beam_size=100)


def limit(kind, value):
    resource.setrlimit(kind, (int(value), resource.RLIM_INFINITY))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


ka.text.export_generator("model", [], tokenizer, generate)
tokenizer.save("tokenizer.model")
before = files()

# A full disk names the file, and leaves what was there.
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limit(resource.RLIMIT_FSIZE, 2000)
with pytest.raises(OSError, match="too large: 'model'"):
    ka.text.export_generator("model", [], tokenizer, generate)
with pytest.raises(OSError, match=r"too large: 'tokenizer\.model'"):
    tokenizer.save("tokenizer.model")
limit(resource.RLIMIT_FSIZE, resource.RLIM_INFINITY)
assert files() == before

loaded = tf.saved_model.load("model")
loaded.serve(tf.constant(["cat"]))
books = [tf.fill([1500], "the cats sleep. " * n) for n in (4250, 500)]  # 68 KB and 8 KB each
pages_of_data = int(Path("/proc/self/statm").read_text().split()[5])
limit(resource.RLIMIT_DATA, pages_of_data * resource.getpagesize() + 700e6)

# One batch of all these would need 2 GB for each copy of its logits.
assert len(loaded.serve(tf.fill([1000], "cat"))["text"]) == 1000

usage = resource.getrusage(resource.RUSAGE_SELF)
limit(resource.RLIMIT_CPU, usage.ru_utime + usage.ru_stime + 4)
for strings in books:
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 1024 tokens"):
        loaded.serve(strings)
limit(resource.RLIMIT_CPU, resource.RLIM_INFINITY)

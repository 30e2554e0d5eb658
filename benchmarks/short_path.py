"""The manual's Transformer translator on Multi30k, beside the same with keras-hub's layers.

Ours trains for --minutes with plain `fit`. keras-hub's then trains for as many steps, on the same
batches. It needs keras-hub, and the `examples` extra.
"""

import argparse
import gzip
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import in_process

VOCABULARY, WIDTH, HEADS, BATCH_SIZE, BEAM_SIZE, NEW_TOKENS = 4000, 128, 4, 32, 4, 80
SPLITS = {"validation": "val", "test": "test_2016_flickr"}
SENTENCES_PER_CALL = 100


def read(folder: Path, split: str) -> tuple[list[str], list[str]]:
    files = (folder / f"{split}.{language}.gz" for language in ("en", "fr"))
    english, french = (gzip.decompress(x.read_bytes()).decode().splitlines() for x in files)
    return english, french


def build(side: str, size: int, scales_hub: bool) -> Any:
    import keras
    from keras import layers

    import keras_attention as ka

    words = layers.Embedding(size, WIDTH, mask_zero=True)
    if side == "keras_attention":
        embed = keras.Sequential([words, ka.SinusoidalPositions()])
        encoder = ka.TransformerBlock(ka.MultiHeadAttention(HEADS))
        cross = ka.MultiHeadAttention(HEADS)
        decoder = ka.TransformerBlock(ka.MultiHeadAttention(HEADS), cross_attention=cross)
    else:
        from keras_hub import layers as hub

        positions = hub.SinePositionEncoding()
        positions.supports_masking = True  # or the attention and the loss would count padding

        def embed(ids: Any) -> Any:
            x = layers.Rescaling(WIDTH**0.5)(words(ids)) if scales_hub else words(ids)
            return layers.Add()([x, positions(x)])

        encoder = hub.TransformerEncoder(4 * WIDTH, HEADS)
        decoder = hub.TransformerDecoder(4 * WIDTH, HEADS)
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    decoded = decoder(embed(target), encoder(embed(source)))
    if side == "keras_attention":  # keras-hub's decoder ends with a norm of its own
        decoded = layers.LayerNormalization()(decoded)
    return keras.Model([source, target], layers.Dense(size)(decoded))


def run(side: str, args: argparse.Namespace, steps: int | None) -> tuple[int, float, float, int]:
    """Trains for `steps`, or else by the clock. Gives steps, ms a step, BLEU and parameters."""
    import keras
    from sacrebleu import corpus_bleu

    import keras_attention as ka

    english, french = read(args.folder, "train")
    tokenizer = ka.text.Tokenizer.learn(english + french, VOCABULARY)
    keras.utils.set_random_seed(args.seed)
    model, ends = build(side, tokenizer.vocabulary_size, args.scale_hub), [time.perf_counter()]

    def note_step(batch: int, logs: Any = None) -> None:
        ends.append(time.perf_counter())
        model.stop_training = len(ends) > steps if steps else ends[-1] - ends[0] > 60 * args.minutes

    shown, labels = tokenizer.teacher_forcing(french)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    keras.utils.set_random_seed(args.seed)  # so that both sides shuffle alike
    stopper = keras.callbacks.LambdaCallback(on_train_batch_end=note_step)
    inputs = [tokenizer(english), shown]
    model.fit(inputs, labels, BATCH_SIZE, epochs=10**6, callbacks=[stopper], verbose=0)

    sources, references = (x[: args.sentences] for x in read(args.folder, SPLITS[args.split]))
    translator, texts = ka.Generator(model, tokenizer=tokenizer, beam_size=BEAM_SIZE), []
    for i in range(0, len(sources), SENTENCES_PER_CALL):
        texts += translator(sources[i : i + SENTENCES_PER_CALL], NEW_TOKENS)
    step, bleu = 1000 * float(np.median(np.diff(ends))), corpus_bleu(texts, [references]).score
    return len(ends) - 1, step, bleu, model.count_params()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has train.en.gz, val.fr.gz and so on")
    parser.add_argument("--minutes", type=float, default=10.0)
    parser.add_argument("--steps", type=int, help="train for this many steps, not by the clock")
    parser.add_argument("--split", choices=SPLITS, default="validation")
    parser.add_argument("--sentences", type=int, help="score only this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--scale-hub", action="store_true", help="multiply its embeddings by √width, as ours are"
    )
    args = parser.parse_args()
    print(f"| layers | parameters | steps | median step, ms | {args.split} BLEU |")
    print("| --- | --- | --- | --- | --- |")
    steps = args.steps
    for side in ("keras_attention", "keras-hub"):
        steps, step, bleu, size = in_process(side, run, side, args, steps)
        print(f"| {side} | {size:,} | {steps:,} | {step:.0f} | {bleu:.1f} |", flush=True)


if __name__ == "__main__":
    main()

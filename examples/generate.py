"""Continues prompts with a pretrained language model, distilgpt2 by default.

    python examples/generate.py "The history of Paris" --temperature 0.8

The script downloads the model and rebuilds it in Keras with this package's
layers. It prints each prompt with its continuation.
"""

import sys

from ka_examples.cli import flags, pretrained, process, search  # isort: skip  (readies the process)

import keras

import keras_attention as ka
from ka_examples.serving.conversation import AS_WRITTEN


def main() -> None:
    parser = flags.new_parser(__doc__)
    parser.add_argument(
        "prompts",
        nargs="*",
        metavar="PROMPT",
        default=["The history of Paris"],
        help='one or more texts to continue (default: "The history of Paris")',
    )
    pretrained.add_flag(parser, "distilbert/distilgpt2", "350 MB")
    search.add_flags(parser, new_tokens=40)
    args = parser.parse_args()

    model, tokenizer, settings, positions = pretrained.load(args.model)
    options = search.options(settings, args)
    start = (
        search.end_ids(settings)[:1] if settings.bos_token_id is None else [settings.bos_token_id]
    )
    prompts = [tokenizer.encode(prompt) or start for prompt in args.prompts]
    if not all(prompts):
        sys.exit("A prompt is empty, and the model has no token to start from. Give some text.")
    if (longest := max(map(len, prompts))) + args.max_new_tokens > positions:
        sys.exit(
            f"The model has {positions} positions, too few for a prompt of {longest} tokens and "
            f"{args.max_new_tokens} more. Shorten the prompt, or lower --max-new-tokens."
        )
    try:
        generator = ka.Generator(model, **options)
        result = generator(keras.utils.pad_sequences(prompts, value=-1), args.max_new_tokens)
    except ValueError as error:
        sys.exit(str(error))
    for prompt, ids, length in zip(prompts, result.ids.numpy(), result.lengths, strict=True):
        print(tokenizer.decode(prompt + ids[:length].tolist(), **AS_WRITTEN))


if __name__ == "__main__":
    process.run(main)

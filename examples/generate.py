"""Continues prompts with a pretrained language model, distilgpt2 by default.

    python examples/generate.py "The history of Paris" --temperature 0.8

The script downloads the model and rebuilds it in Keras with this package's
layers. It prints each prompt with its continuation.
"""

import sys

from ka_examples.cli import flags, pretrained, process  # isort: skip  (first: readies the process)

import keras

import keras_attention as ka


def main() -> None:
    parser = flags.new_parser(__doc__)
    parser.add_argument(
        "prompts",
        nargs="*",
        metavar="PROMPT",
        default=["The history of Paris"],
        help='one or more texts to continue (default: "The history of Paris")',
    )
    pretrained.add_flags(parser, "distilbert/distilgpt2", "350 MB", new_tokens=40)
    args = parser.parse_args()

    model, tokenizer, end_ids, positions = pretrained.load(args.model)
    prompts = [tokenizer.encode(prompt).ids or end_ids[:1] for prompt in args.prompts]
    if (longest := max(map(len, prompts))) + args.max_new_tokens > positions:
        sys.exit(
            f"The model has {positions} positions, too few for a prompt of {longest} tokens and "
            f"{args.max_new_tokens} more. Shorten the prompt, or lower --max-new-tokens."
        )
    try:
        generator = ka.Generator(model, end_ids, **pretrained.search_options(args))
        result = generator(keras.utils.pad_sequences(prompts, value=-1), args.max_new_tokens)
    except ValueError as error:
        sys.exit(str(error))
    for prompt, continuation in zip(prompts, result.ids.numpy().tolist(), strict=True):
        print(tokenizer.decode(prompt + continuation))


if __name__ == "__main__":
    process.run(main)

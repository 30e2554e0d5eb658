"""Chats in the terminal with a pretrained language model, SmolLM2 by default.

    python examples/chat.py --system "Answer in one sentence."

The script downloads the model and rebuilds it in Keras with this package's
layers. Ctrl-C stops an answer, and Ctrl-D ends the chat.
"""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator

from ka_examples.cli import flags, pretrained, process, search  # isort: skip

import keras_attention as ka
from ka_examples.serving.conversation import Conversation


def parse_arguments() -> argparse.Namespace:
    parser = flags.new_parser(__doc__)
    pretrained.add_flag(parser, "HuggingFaceTB/SmolLM2-135M-Instruct", "270 MB")
    search.add_flags(parser, new_tokens=256)
    parser.add_argument(
        "--system",
        help="the system prompt: instructions for the model (default: from its chat template)",
    )
    parser.add_argument(
        "--context",
        type=flags.positive_integer,
        default=2048,
        help="the maximum length of the conversation, in tokens. Beyond it, the oldest turns are "
        "dropped (default: %(default)s)",
    )
    return parser.parse_args()


def tell(message: str) -> None:
    """Standard output has the answers alone."""
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def noting_ctrl_c() -> Iterator[list[bool]]:
    """Inside, Ctrl-C only fills the list. So it interrupts no step, and the cache stays whole."""
    pressed: list[bool] = []
    usual = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)


def start(args: argparse.Namespace) -> Conversation:
    tell(f"Loading {args.model}…")
    model, tokenizer, settings, positions = pretrained.load(args.model, for_chat=True)
    if (context := min(args.context, positions)) <= args.max_new_tokens:
        sys.exit(
            f"An answer of {args.max_new_tokens:,} tokens leaves no room for your message in a "
            f"context of {context:,} tokens. Lower --max-new-tokens."
        )
    tell("Preparing the model to generate with a cache…")
    generator = ka.Generator(model, **search.options(settings, args))
    chat = Conversation(generator, tokenizer, args.system, context, args.max_new_tokens)
    tell("Checking and compiling the model. This takes a minute or two…")
    greeting = chat.prompt([{"role": "user", "content": "Hello"}])
    generator([greeting], 1, prompt_cache=chat.prompt_cache, seed=0)
    return chat


def reply(chat: Conversation, message: str) -> None:
    if dropped := chat.add(message):
        oldest = "exchange was" if dropped == 1 else f"{dropped} exchanges were"
        tell(f"[The context is full, so the oldest {oldest} dropped.]")
    with noting_ctrl_c() as pressed:
        for text in chat.answer():
            print(text, end="", flush=True)
            if pressed:
                break
    print(flush=True)
    if pressed:
        tell("[Stopped.]")


def main() -> None:
    try:
        chat = start(parse_arguments())
    except ValueError as error:
        sys.exit(str(error))
    tell("Ready. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while True:
        try:
            message = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        try:
            if message:
                reply(chat, message)
        except ValueError as error:
            tell(f"[{error}]")


if __name__ == "__main__":
    process.run(main)

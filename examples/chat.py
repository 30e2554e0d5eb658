"""Chats in the terminal with SmolLM2, rebuilt in Keras on this package's layers."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator

from ka_examples.cli import flags, pretrained, process  # isort: skip

import keras_attention as ka
from ka_examples.serving.conversation import Conversation


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained.add_flags(parser, "HuggingFaceTB/SmolLM2-135M-Instruct", "270 MB", new_tokens=256)
    parser.add_argument("--system", help="instructions for the model (default: its template's own)")
    parser.add_argument(
        "--context",
        type=flags.positive_integer,
        default=2048,
        help="the most tokens of the conversation that the model reads (default: %(default)s)",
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
    template = pretrained.chat_template(args.model)
    model, tokenizer, end_ids, positions = pretrained.load(args.model)
    if (context := min(args.context, positions)) <= args.max_new_tokens:
        sys.exit(f"A context of {context:,} tokens needs a lower --max-new-tokens.")
    tell("Deriving the model's step…")
    generator = ka.Generator(model, end_ids, **pretrained.search_options(args))
    chat = Conversation(generator, tokenizer, template, args.system, context, args.max_new_tokens)
    tell("Checking and compiling it, which takes a minute or two…")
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

"""A conversation with a chat model: its turns, its prompt, and its answers as they are written."""

from collections.abc import Iterator
from typing import Any

import keras_attention as ka

PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer decodes half of one to
# For a tokenizer's `decode`. Tidying spaces would change text that has been printed already.
AS_WRITTEN = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


class Conversation:
    def __init__(
        self,
        generator: ka.Generator,
        tokenizer: Any,
        system: str | None,
        context: int,
        max_new_tokens: int,
    ) -> None:
        self.generator, self.tokenizer, self.max_new_tokens = generator, tokenizer, max_new_tokens
        self.system = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        self.prompt_cache, self.room = ka.PromptCache(context), context - max_new_tokens

    def prompt(self, turns: list[dict[str, str]]) -> list[int]:
        try:
            return self.tokenizer.apply_chat_template(
                self.system + turns, add_generation_prompt=True, return_dict=False
            )
        except Exception as error:  # a template is code that comes with the model
            raise ValueError(f"The model's chat template failed: {error}") from error

    def add(self, message: str) -> int:
        """Adds the user's turn. Returns how many earlier exchanges were dropped to make room."""
        turns = [*self.turns, {"role": "user", "content": message}]
        if (alone := len(self.prompt(turns[-1:]))) > self.room:
            raise ValueError(
                f"That message makes a prompt of {alone:,} tokens, and there is room for "
                f"{self.room:,}. Shorten it, or start again with a larger --context."
            )
        dropped = 0
        if len(self.prompt(turns)) > self.room:
            # What is left must be read again, so leave room for several turns.
            while len(turns) > 1 and len(self.prompt(turns)) > 3 * self.room // 4:
                turns, dropped = turns[2:], dropped + 1
        self.turns = turns
        return dropped

    def answer(self) -> Iterator[str]:
        """New text after each token, in whole characters. What was yielded joins the turns."""
        stream = self.generator.stream(
            [self.prompt(self.turns)], self.max_new_tokens, self.prompt_cache
        )
        self.turns.append(turn := {"role": "assistant", "content": ""})
        ids = []
        for token in stream:
            ids.append(int(token[0]))
            text = self.tokenizer.decode(ids, **AS_WRITTEN).rstrip(PART_OF_A_CHARACTER)
            new = text[len(turn["content"]) :]
            turn["content"] += new
            yield new

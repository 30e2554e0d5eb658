"""Tokens as people read them: in whole characters, as labels, and joined into words."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence

from keras_attention._text.vocabulary import ESCAPE, ESCAPES

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
UNSPACED = "\u0e00-\u0eff\u3000-\u9fff"  # Thai, Lao, Japanese and Chinese put no space after a word


class Token(str):
    """A token that may be only a part of a word. Any other string is a word of its own.

    `text` is what the token adds to its text, with any space before it. A character that takes
    several tokens is in the last of them.
    """

    text: str

    @classmethod
    def of(cls, name: str, text: str) -> "Token":
        token = cls(name)
        token.text = text
        return token


def piece_of(name: str) -> bytes:
    """The bytes that a SentencePiece token stands for."""
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
        return bytes.fromhex(byte[1])
    return name.replace("\u2581", " ").encode()


def characters(pieces: Iterable[bytes]) -> Iterator[str]:
    """Yields the characters that each piece completes, and at last whatever is left over."""
    decoder, held = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for piece in pieces:
        text = held + decoder.decode(piece)
        held = ESCAPE if text.endswith(ESCAPE) else ""  # the next character says what it means
        text = text.removesuffix(held)
        for plain, escaped in reversed(ESCAPES):
            text = text.replace(escaped, plain.lstrip("^"))
        yield text
    yield held + decoder.decode(b"", final=True)


def readable(token: str) -> str:
    """The token's label in a picture. No font draws a control character, so it is spelled out."""
    if not isinstance(token, Token):
        return CONTROL.sub(lambda found: repr(found[0])[1:-1], token)
    return Token.of(readable(token.text.strip(" ")) or ("␣" if token.text else "…"), token.text)


def words_of(tokens: Sequence[str]) -> tuple[list[str], list[int]]:
    """The words that the tokens spell, and the number of each token's word."""
    words: list[str] = []
    numbers = []
    for token in tokens:
        last = words[-1] if words else None
        if isinstance(last, Token) and isinstance(token, Token) and is_one_word(last, token):
            words[-1] = Token.of(last + token, last.text + token.text)
        else:
            words.append(token)
        numbers.append(len(words) - 1)
    return [*map(readable, words)], numbers


def is_one_word(first: Token, second: Token) -> bool:
    """A space belongs to the word that follows it."""
    is_apart = second.text[:1].isspace() or re.search(rf"[\s{UNSPACED}]\Z", first.text)
    return not (is_apart and first.text.strip())

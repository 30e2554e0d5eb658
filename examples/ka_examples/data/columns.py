"""Which two columns are the sentences, where that is plain, and whether a row names them."""

import locale
import re
from collections.abc import Sequence

SIDES = ({"source", "src", "input", "original"}, {"target", "tgt", "trg", "output", "translation"})
MORE_LANGUAGES = """eng fra fre deu ger spa ita por rus chinese hindi ukrainian anglais français
    francais allemand espagnol englisch französisch español inglés"""
FILLERS = """text texte sentence sentences phrase phrases word words language lang column col cible
    traduction quelle ziel"""
LANGUAGES = {*filter(str.isalpha, locale.locale_alias), *MORE_LANGUAGES.split()}
COLUMN_WORDS = LANGUAGES.union(*SIDES, FILLERS.split())
Column = Sequence[str]


def words_of(cell: str) -> set[str]:
    """The words of a column's name, and none for what may be anything else."""
    cell = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower()
    words = set(re.findall(r"[^\W\d_]+", re.sub(r"^(\w\w)[-_]\w\w$", r"\1", cell)))  # en_GB is en
    is_sentence = re.search(r"[.!?,]|^\w\w \w\w$", cell)  # "he is" is also two languages' codes
    return words if words <= COLUMN_WORDS and not is_sentence else set()


def has_header(columns: list[Column]) -> bool:
    """Whether the first row names two columns, or stands above row numbers or ids."""
    above_ids = len(columns) > 2 and any(are_ids(x[1:]) and not are_ids(x[:1]) for x in columns)
    return above_ids or names_two_columns([x[0] for x in columns if x[0] not in x[1:]])


def names_two_columns(row: Sequence[str]) -> bool:
    return len({cell.lower() for cell in row if words_of(cell)}) > 1


def are_ids(cells: Column) -> bool:
    return bool(cells) and all(re.fullmatch(r"[!-~]*?\d[!-~]*+", cell) for cell in cells)


def sentence_columns(names: Column, columns: list[Column]) -> list[int] | None:
    """The source's and the target's. Without names to go by, only the first two can be plain."""
    text = [i for i, cells in enumerate(columns) if any(cells)]
    if (count := len(text)) > 2:
        text = [i for i in text if not are_ids([*filter(None, columns[i])])]
    # A few values over and over are labels, such as language codes.
    varied = [i for i in text if count == 2 or len(set(columns[i])) ** 2 >= len(columns[i])]
    source, target, languages = (
        [i for i in varied if names and words_of(names[i]) & words]
        for words in (*SIDES, LANGUAGES - {"id", "no"})
    )
    if len(source) == len(target) == 1 and source != target:
        return source + target
    if len(languages) > 1:
        return languages if len(languages) == 2 else None
    if count < 2 or len(varied) < 2 or varied[:2] != text[:2]:
        return [0, 1] if count < 2 else None
    # Further columns must be credits, which begin alike, or notes: mostly a word, or missing.
    brief = {
        i: 2 * sum(x.isascii() and " " not in x for x in columns[i]) > len(columns[i])
        for i in varied
    }
    notes = [
        i for i in varied[2:] if len({x[:5] for x in columns[i]}) == 1 or brief[i] > brief[text[0]]
    ]
    return text[:2] if notes == varied[2:] else None

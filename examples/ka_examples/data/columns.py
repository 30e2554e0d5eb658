"""Whether a table has a header, and which two columns are the sentences, where that is plain."""

import functools
import pickle
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

Column = Sequence[str]
SIDES = ({"source", "src", "input", "original"}, {"target", "tgt", "trg", "output", "translation"})
FILLERS = """text texte sentence sentences phrase phrases word words language lang column col cible
    traduction quelle ziel question answer prompt response front back"""
COLUMN_WORDS = set(FILLERS.split()).union(*SIDES)
CODES_THAT_ARE_WORDS = "an my so to arm cat fur her ice leg may run sun tie ton"


def words_of(cell: str) -> list[str]:
    """Without case, accents or a variant, as in `en_GB`. A sentence has none."""
    cell = re.sub(r"^(\w{2,3})[-_](\w\w|[A-Z][a-z]{3})$|\(.*\)|^.*([!?,].*|[.。])$", r"\1", cell)
    cell = unicodedata.normalize("NFKD", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower())
    return re.findall(r"[^\W\d_]+", re.sub("[\u0300-\u036f]", "", cell))


@functools.cache
def languages() -> dict[str, str]:
    """Each language's code, by its codes, its own name, and its names in four common languages."""
    from babel import core, localedata

    codes = {x for x in localedata.locale_identifiers() if x.isalpha()}
    names = {x: y for x, y in core.get_global("language_aliases").items() if y in codes}
    for code in sorted(codes):
        # `babel.Locale` would keep all of each language's data, which comes to 150 MB.
        data = pickle.loads(Path(localedata.resolve_locale_filename(code)).read_bytes())
        named = codes if code in ("de", "en", "es", "fr") else {code, "en"}
        names |= {" ".join(words_of(y)): x for x, y in data["languages"].items() if x in named}
    names |= {x: x for x in codes} | {"cn": "zh", "cz": "cs", "jp": "ja", "sp": "es", "": ""}
    return {x: code for x, code in names.items() if x not in CODES_THAT_ARE_WORDS.split()}


def language_of(cell: str) -> str | None:
    """The code for a name such as `French text`, "" for one such as `text`, and else None."""
    words = words_of(cell[:60])
    return languages().get(" ".join(x for x in words if x not in COLUMN_WORDS)) if words else None


def is_name(cell: str) -> bool:
    return language_of(cell) is not None


def header_rows(columns: list[Column]) -> tuple[bool, int | None]:
    """Whether the first row is a header, and the index of any row of which that is in doubt."""
    wide = len(columns) > 2
    found = wide and any(are_ids(x[1:]) and not are_ids(x[:1]) for x in columns)
    # A language's code that fills a column is no name.
    top = [x[:10] for x in columns if not (wide and x[1:] and all(map(is_name, x[:10])))]
    for i, row in enumerate(rows := [*zip(*top, strict=True)]):
        names = [cell for cell in row if is_name(cell)]
        found |= i == 0 and len({*map(str.lower, names)}) > 1
        # Short codes are words too, such as `it` and `no`, and "English, Anglais" is a pair.
        words = {word for x in names for word in words_of(x)} - {*FILLERS.split()}
        sure = any(len(word) > 3 or word in ("en", "eng") for word in words)
        is_another = row != rows[0] and len({language_of(x) or x.lower() for x in names}) > 1
        if sure and (is_another or (i == 0 and not found)):
            return found, i
    return found, None


def are_ids(cells: Column) -> bool:
    return bool(cells) and all(re.fullmatch(r"[!-~]*?\d[!-~]*+", cell) for cell in cells)


def are_labels(cells: Column) -> bool:
    """A few values over and over, such as language codes, or cells that all begin alike."""
    return len(set(cells)) ** 2 < len(cells) or len({x[:5] for x in cells}) == 1 < len(cells)


def are_words(cells: Column) -> bool:
    """Whether most are one word, or missing. A script without spaces is never ASCII."""
    return 2 * sum(x.isascii() and " " not in x for x in cells) > len(cells)


def sentence_columns(names: Column, columns: list[Column]) -> list[int] | None:
    """The source's and the target's, or None if that would be a guess."""
    text = [i for i, cells in enumerate(columns) if any(cells)]
    # Here `id` and `no` seldom mean Indonesian and Norwegian, and `src_lang` is a column of codes.
    keys, wide = [i for i, x in enumerate(names) if x.lower() in ("id", "no")], len(columns) > 2
    text = [i for i in text if not ((wide or i in keys) and are_ids([*filter(None, columns[i])]))]
    named = [i for i in text if names and is_name(names[i]) and i not in keys]
    named = [i for i in named if len(text) == 2 or not all(map(is_name, columns[i]))]
    source, target = ([i for i in named if side & {*words_of(names[i])}] for side in SIDES)
    in_languages = [i for i in named if language_of(names[i])]
    if (source and target) or len(in_languages) > 1:
        chosen = [*dict.fromkeys((source + target if source and target else []) + in_languages)]
        return chosen if len(chosen) == 2 else None
    first, later = [columns[i] for i in text[:2]], [columns[i] for i in text[2:]]
    if not later or (len(later) == 1 and all(x.startswith("CC-BY") for x in later[0])):
        return text[:2] if len(first) == 2 else None  # The credits are those of manythings.org.
    # Beside single words, a further word may as well be the translation as a note.
    notes = all(are_labels(x) or (are_words(x) and not any(map(are_words, first))) for x in later)
    return text[:2] if notes and not any(map(are_labels, first)) else None

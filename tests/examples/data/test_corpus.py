"""Corpora as people, Windows and spreadsheets save them."""

import csv
import gzip
import io
import random

import pytest

from ka_examples.data import translation
from ka_examples.data.corpus import read_corpus
from ka_examples.data.lines import CorpusError

PAIRS = [
    ('He said "yes"', "Il a dit « oui »"),
    ("a\u2028b\u2029c\x85d\x0ce", "été"),
    ('"Well, no; never."', "Eh bien, non ; jamais."),
    ('"Go', 'Va"'),
    ("12", "douze"),
]


def table(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def sheet(rows, delimiter=",", **options):
    csv.writer(file := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return file.getvalue()


def files(folder, *contents):
    paths = [folder / f"{i}.txt" for i in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return paths


CLEAN, SIDES, NUMBERED = table(PAIRS), list(zip(*PAIRS, strict=True)), list(enumerate(PAIRS))
FORMS = {
    "clean": [CLEAN],
    "gzip": [gzip.compress(CLEAN.encode())],
    "mark": [CLEAN.encode("utf-8-sig")],
    "joined files": [table(PAIRS[:2]).encode("utf-8-sig") + table(PAIRS[2:]).encode("utf-8-sig")],
    "utf-16": [CLEAN.encode("utf-16")],
    "utf-16-be": [("\ufeff" + CLEAN).encode("utf-16-be")],
    "utf-16 with no mark": [CLEAN.encode("utf-16-le")],
    "utf-32": [CLEAN.encode("utf-32")],
    "crlf": [CLEAN.replace("\n", "\r\n") + "\x1a"],
    "cr": [CLEAN.replace("\n", "\r")],
    "cr, and a last lf": [CLEAN.replace("\n", "\r") + "\n"],
    "cr, but lf at the end": [CLEAN.replace("\n", "\r", 4) + "\n\n"],
    "cr under a header with lf": ["en\tfr\n" + CLEAN.replace("\n", "\r")],
    "joined files of cr": [CLEAN.replace("\n", "\r").replace("été\r", "été\r\n")],
    "aligned, cr and a last lf": ["\r".join(side) + "\n" for side in SIDES],
    "stray cr in a sentence": [CLEAN.replace("He said", "He\rsaid")],
    "pasted files of crlf": [CLEAN.replace("\t", "\r\t").replace("\n", "\r\n")],
    "blank lines": ["\n" + CLEAN.replace("\n", "\n\n \t\n").rstrip()],
    "credits": [CLEAN.replace("\n", "\tCC-BY 2.0 (France), #1; #2\n")],
    "trailing tabs": [CLEAN.replace("\n", "\t\t\n", 3)],
    "decomposed": [CLEAN.replace("é", "e\u0301")],
    "commas": [sheet(PAIRS)],
    "semicolons": [sheet(PAIRS, ";")],
    "all quoted": [sheet(PAIRS, quoting=csv.QUOTE_ALL)],
    "sep line": ["sep=;\r\n" + sheet(PAIRS, ";")],
    "spreadsheet's tabs": [sheet(PAIRS, "\t").encode("utf-16")],
    "line break in a cell": [sheet([('He said\n"yes"', PAIRS[0][1]), *PAIRS[1:]], "\t")],
    "empty rows and columns": [sheet([("",) * 4, *(("", *pair, "") for pair in PAIRS)])],
    "header": ["English\tFrançais\n" + CLEAN],
    "title": ["Some phrases\n" + CLEAN],
    "title and header": ["Some phrases\t\nEnglish\tFrench\n" + CLEAN],
    "titles without tabs": ["Some phrases\nSecond edition\n\nEnglish\tFrench\n" + CLEAN],
    "title over ids": [
        sheet([("", "A, B", ""), ("ID", "en", "fr"), *((i, *x) for i, x in NUMBERED)])
    ],
    "aligned, one title": [
        "\n".join(x) for x in zip(("Some phrases", ""), ("en", "fr"), *PAIRS, strict=True)
    ],
    "header of codes": [sheet([("en", "fr"), *PAIRS], ";").encode("utf-8-sig")],
    "header of locales": ["en-US\tfr_CA\n" + CLEAN],
    "header of scripts": ["eng_Latn\tswh_Latn\n" + CLEAN],
    "header of rarer languages": ["Haitian Creole (Haiti)\tYoruba text\n" + CLEAN],
    "header of own names": ["Kiswahili\t日本語\n" + CLEAN],
    "header of flash cards": ["Front\tBack\n" + CLEAN],
    "joined files with headers": ["en\tfr\n" + table([*PAIRS[:2], ("en", "fr"), *PAIRS[2:]])],
    "header that swaps": [sheet([("target_text", "SourceText"), *(x[::-1] for x in PAIRS)])],
    "row numbers": [sheet([("", "en", "fr"), *((i, *pair) for i, pair in enumerate(PAIRS))])],
    "sentence ids": [table(("1", source, "2", target) for source, target in PAIRS)],
    "text ids": [sheet([("ID", "English", "French"), *((f"S{i}", *x) for i, x in NUMBERED)])],
    "ids, no header": [table((f"doc-{i}.2", *x) for i, x in NUMBERED)],
    "numbers, unknown names": [
        sheet([("Row", "Before", "After"), *((i, *x) for i, x in NUMBERED)])
    ],
    "notes between": [sheet([("en", "Notes", "fr"), *((a, f"see {a}", b) for a, b in PAIRS)])],
    "notes after": [table((a, b, "ask again" * (i == 2)) for i, (a, b) in NUMBERED)],
    "credits that differ": [table((*x, f"CC-BY 2.0, by #{i}") for i, x in NUMBERED)],
    "named codes": [
        sheet([("src_lang", "tgt_lang", "src", "tgt"), *(("en", "fr", *x) for x in PAIRS)])
    ],
    "aligned": ["\n".join(side) for side in SIDES],
    "aligned, headers": ["\n".join(x) for x in zip(("source", "target"), *PAIRS, strict=True)],
    "aligned, from a spreadsheet": [sheet([x] for x in side) for side in SIDES],
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_corpus(form, tmp_path):
    assert read_corpus(files(tmp_path, *FORMS[form])) == PAIRS


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hello."', '"Bonjour."'), ("Go.", "Va.")],
        [('"Yes, sir."', "Oui, monsieur."), ("No, sir.", "Non.")],
        [('"One', "Un"), ('two"', "deux")],
        [("He is", "El es")],
        [("No", "Non"), ("English", "Anglais")],
        [("English.", "Anglais."), ("Go.", "Va.")],
        [("cat", "kat"), ("it", "es"), ("word", "mot")],
    ],
)
def test_what_only_looks_like_quoting_or_a_header_stays(pairs, tmp_path):
    assert read_corpus(files(tmp_path, table(pairs))) == pairs
    assert read_corpus(files(tmp_path, *map("\n".join, zip(*pairs, strict=True)))) == pairs


def test_what_python_s_csv_writes_is_read_back_or_refused_and_never_misread(tmp_path):
    rng, read = random.Random(0), 0
    for _ in range(300):
        cells = ["".join(rng.choices('xz ,;"', k=4)).strip() + "q" for _ in range(8)]
        pairs = list(zip(cells[::2], cells[1::2], strict=True))
        try:
            found = read_corpus(files(tmp_path, sheet(pairs, rng.choice(",;\t"))))
        except CorpusError:
            continue
        assert found == pairs
        read += 1
    assert read > 290


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (["a\nb\n", "x\n"], "0.txt has 2 lines, but .*1.txt has 1"),
        ([table(PAIRS[:2]), table(PAIRS[3:])], "0.txt has columns.* Join tables"),
        (["a\nb\n", "1\tx\n2\ty\n"], "1.txt has columns"),
        (["a\tx\nb y\n"], "0.txt, line 2: there is no tab"),
        (["one\ntwo\n"], "0.txt, line 1: .* one column"),
        (["Well, yes.\nNo.\n"], "0.txt, line 2: .* one column"),
        (["a,x\nb,y\nWell, no,Non\n"], "line 3: there are 3 columns, where other lines have 2"),
        (["a\tx\nb\tc\ty\n"], "line 2: there are 3 columns"),
        (["Well, no;Non\n"], "line 1: both commas and semicolons .*--delimiter"),
        (['a,x\n"b,y\nc,z\n'], "line 2: a cell's quotation marks do not pair up"),
        (["a\tx\nb\té\nç\tz\n".encode("cp1252")], "line 2: .* --encoding windows-1252"),
        (["a\tx\nb\ty\n".encode("utf-16")[:-1]], "line 2: this is not UTF-8"),
        (["日本\tx\n".encode("utf-16-le")], "line 1: this is not UTF-8.* --encoding"),
        (['{"en": "a", "fr": "x"}\n{"en": "b", "fr": "y"}\n'], "JSON Lines.* CSV"),
        (['[\n  ["a", "x"],\n  ["b", "y"]\n]'], "JSON"),
        (['{"en": "a"}\n', '{"fr": "x"}\n'], "JSON"),
        (['<?xml version="1.0"?>\n<tmx>\n\t<tu/>\n</tmx>\n'], "XML"),
        ([gzip.compress(CLEAN.encode(), 0)[:-12]], "0.txt: the gzip data is cut off"),
        ([b"PK\x03\x04 and so on"], "workbook"),
        ([""], "0.txt: there is no pair"),
        (["a\n", " \n"], "no pair"),
        (["source,target\n"], "no pair"),
        (["ID,English,French\n"], "no pair"),
        (["ID,English,French\nS1,,Va.\nS2,,Non.\n"], "--columns"),
        (["ID,French\nS1,Va.\nS2,Non.\n"], "--columns"),
        ([",\n,\n"], "no pair"),
    ],
)
def test_broken_corpora(contents, message, tmp_path):
    with pytest.raises(CorpusError, match=message):
        read_corpus(files(tmp_path, *contents))


def test_what_is_left_out_is_reported(tmp_path, capsys):
    corpus = files(tmp_path, "Notes\nen\na\n\nc\nd\n", "\nfr\nx\ny\nz\n\n")
    assert read_corpus(corpus) == [("a", "x"), ("c", "z")]
    said = capsys.readouterr().out
    assert "left out 2 pairs" in said
    assert "line 1: left out a title, 'Notes'" in said
    assert "line 2: left out a header row" in said
    assert "read 2 pairs. The first is ['a', 'x']" in said


@pytest.mark.parametrize(
    ("top", "asked", "answer", "kept"),
    [
        ([("English", "Elvish")], "line 1: .* give --header", True, 0),
        ([("Polish", "Polir")], "line 1: .* If it is a pair, give --no-header", False, 1),
        ([("Edition", "2"), ("English", "French")], "line 2: .* delete .* --no-header", False, 2),
        ([("en", "fr"), ("German", "Polish")], "line 2: .* pair, give --header", True, 1),
    ],
)
def test_a_row_that_may_be_a_header_is_asked_about(top, asked, answer, kept, tmp_path):
    corpus = files(tmp_path, table(top) + CLEAN)
    with pytest.raises(CorpusError, match=asked):
        read_corpus(corpus)
    assert read_corpus(corpus, header=answer) == top[len(top) - kept :] + PAIRS


@pytest.mark.parametrize("saved", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_overrules_the_flag(saved, tmp_path):
    corpus = files(tmp_path, ("\ufeff" + CLEAN).encode(saved))
    assert read_corpus(corpus, encoding="windows-1252") == PAIRS


WORDS = [("bread", "pain"), ("moon", "lune"), ("egg", "oeuf"), ("road", "route")]


@pytest.mark.parametrize("before", ["Unit {} a", "food", "a thing to know {}", "{0}x {0}y"])
def test_a_word_list_s_last_column_is_not_taken_for_notes(before, tmp_path):
    corpus = files(tmp_path, table((before.format(i), *x) for i, x in enumerate(WORDS)))
    with pytest.raises(CorpusError, match="--columns"):
        read_corpus(corpus)
    assert read_corpus(corpus, ["2", "3"]) == WORDS


def test_the_first_rows_of_manythings_org_s_export(tmp_path):
    pairs = [("Go.", "Va !"), ("Go.", "Marche."), ("Go.", "Bouge !")]
    rows = ((*x, f"CC-BY 2.0 (France) Attribution: #{i}") for i, x in enumerate(pairs))
    assert read_corpus(files(tmp_path, table(rows))) == pairs


def test_two_csv_files_of_pairs_are_not_taken_for_two_sides(tmp_path):
    parts = [x.rename(x.with_suffix(".csv")) for x in files(tmp_path, *[sheet(WORDS, ";")] * 2)]
    with pytest.raises(CorpusError, match="has columns"):
        read_corpus(parts)


@pytest.mark.parametrize(
    ("names", "others", "form"),
    [
        (("English", "French"), ("fr", "Anglais"), {}),
        (("English", "French"), ("French", "English"), {"columns": ["1", "2"]}),
        (("Before", "After"), ("after", "before"), {"header": True}),
    ],
)
def test_held_out_files_follow_the_training_header(names, others, form, tmp_path):
    backwards = [x[::-1] for x in PAIRS]
    train, other = files(tmp_path, table([names, *PAIRS]), table([others, *backwards]))
    assert translation.from_files([train], [other], [other], 0, **form) == (PAIRS,) * 3


def test_held_out_files_follow_the_training_suffixes_or_are_refused(tmp_path):
    paths = [tmp_path / name for name in ("a.en.gz", "a.fr.gz")]
    for path, side in zip(paths, SIDES, strict=True):
        path.write_bytes(gzip.compress("\n".join(side).encode()))
    assert translation.from_files(paths, paths, paths[::-1], 0).test == PAIRS
    with pytest.raises(CorpusError, match=r"\['de', 'en'\], but the training .* \['en', 'fr'\]"):
        translation.from_files(paths, paths, files(tmp_path, "German\tEnglish\n" + CLEAN), 0)


UNCLEAR = {
    "language codes": ([("eng", "fra", *x) for x in PAIRS], ["3", "4"]),
    "notes between": ([(a, "ok", b) for a, b in PAIRS], ["1", "3"]),
    "notes before": ([(f"{a[::-1]} is to check", a, b) for a, b in PAIRS], ["2", "3"]),
    "keys": ([(f"menu.{'abcde'[i]}", *x) for i, x in NUMBERED], ["2", "3"]),
    "three languages": ([("de", "fr", "en"), *((a * 2, b, a) for a, b in PAIRS)], ["EN", "fr"]),
    "unknown names": ([("Old", "Memo", "New"), *((a, "ok", b) for a, b in PAIRS)], ["Old", "3"]),
    "a source that is a book": (
        [("Source", "English", "Translation"), *((f"Book {a}", a, b) for a, b in PAIRS)],
        ["English", "Translation"],
    ),
}


@pytest.mark.parametrize("case", UNCLEAR)
def test_unclear_columns_are_shown_and_then_named(case, tmp_path):
    rows, columns = UNCLEAR[case]
    corpus = files(tmp_path, sheet(rows))
    for asked in ((), ["1", "9"], ["1", "1"], ["1", "Klingon"]):
        with pytest.raises(CorpusError, match="--columns") as refusal:
            read_corpus(corpus, asked)
        assert all(f"{i}: {cell}" in str(refusal.value) for i, cell in enumerate(rows[0], 1))
    assert read_corpus(corpus, columns) == PAIRS


def test_the_other_flags(tmp_path):
    def read(content, **form):
        return read_corpus(files(tmp_path, content), **form)

    assert read("été;x\n".encode("cp1252"), encoding="windows-1252") == [("été", "x")]
    assert read("Well, no;Non\n", delimiter=";") == [("Well, no", "Non")]
    assert read(table(PAIRS, "|"), delimiter="|") == read(sheet(PAIRS, "|"), delimiter="|") == PAIRS
    assert read("Old\tNew\n" + CLEAN, header=True) == PAIRS
    assert read("A title\nOld\tNew\n" + CLEAN, header=True) == PAIRS
    assert read("A title\nOld\tNew\n" + CLEAN, columns=["Old", "New"]) == PAIRS
    assert read("English\tAnglais\n" + CLEAN, header=False) == [("English", "Anglais"), *PAIRS]


def test_a_cell_of_any_length(tmp_path):
    long = [("a " * 100_000 + "z", "x")]
    assert read_corpus(files(tmp_path, table(long))) == long

"""sacreBLEU, with the tokenizer that suits the references' script."""

import re
from collections.abc import Sequence

HAN = "[\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]"
# Kana, Thai, Lao, Tibetan, Burmese and Khmer: like Chinese, they put no spaces between words.
UNSPACED = "[\u3040-\u30ff\uff66-\uff9f\u0e00-\u109f\u1780-\u17ff]"


def tokenizer_for(text: str) -> str:
    han, unspaced, letters = (len(re.findall(x, text)) for x in (HAN, UNSPACED, r"\w"))
    if han + unspaced < letters / 5:  # one such sign is as much text as several Latin letters
        return "13a"
    return "zh" if unspaced < han / 10 else "char"


def score_bleu(answers: Sequence[str], references: Sequence[str]) -> tuple[float, str]:
    """The score, and the signature that says how it was computed."""
    from sacrebleu import BLEU

    name = tokenizer_for(" ".join(references))
    # References with no four words in a row would give 0 to any translation.
    short = all(len(BLEU(tokenize=name).tokenizer(x).split()) < 4 for x in references)
    metric = BLEU(tokenize=name, effective_order=short)
    return metric.corpus_score(answers, [references]).score, str(metric.get_signature())

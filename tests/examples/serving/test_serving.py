import pytest

from ka_examples.serving.bleu import score_bleu


@pytest.mark.parametrize(
    ("sentence", "tokenizer"),
    [
        ("猫在垫子上睡觉。", "zh"),
        ("我在 Google 工作了三年。", "zh"),
        ("猫はマットの上で寝ています。", "char"),
        ("แมวนอนหลับอยู่บนเสื่อ", "char"),
        ("Le chat dort sur le tapis de 北京.", "13a"),
        ("le chat dort", "13a"),
    ],
)
def test_a_perfect_translation_scores_100(sentence, tokenizer):
    score, signature = score_bleu([sentence], [sentence])
    assert score == pytest.approx(100)
    assert f"tok:{tokenizer}|" in signature
    assert score_bleu([sentence[:-2]], [sentence])[0] < 99

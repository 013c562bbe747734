from decimal import Decimal

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from megatron_ara.corpus.arabic import language_of, letter_index, numbers, overlap
from megatron_ara.evaluation import statistics
from megatron_ara.evaluation.scores import Score, average, english_losses
from megatron_ara.evaluation.suites import SUITES
from megatron_ara.evaluation.tasks import Item, grade_number, grade_translation
from tests.tokenizer.bases import arabic_documents


@pytest.mark.parametrize(
    ("written", "gold", "right"),
    [
        *(
            (written, "42", True)
            for written in ("٤٢", "۴۲", "42", "42.0", "إذن 6 × 7 = ٤٢.", "#### 42\nوليس 7", "40-42")
        ),
        ("٣٫٥", "3.5", True),
        ("١٬٢٠٠ ريال", "1,200", True),
        ("الناتج −٧", "-7", True),
        ("٣٫٥", "35", False),
        ("-7", "7", False),
        ("لا أعرف", "0", False),
    ],
)
def test_numbers_are_compared_by_value(written, gold, right):
    assert grade_number("t", [Item("", (gold,))], [written]).records == [{"exact_match": float(right)}]
    assert (overlap(written, [gold])[0] > 0) == right


@given(st.integers(-(10**9), 10**9), st.sampled_from(["0123456789", "٠١٢٣٤٥٦٧٨٩", "۰۱۲۳۴۵۶۷۸۹"]))
def test_a_number_reads_the_same_in_every_script(cents, digits):
    value = Decimal(cents) / 100
    assert numbers(f"المجموع {value:,}.".translate(str.maketrans("0123456789", digits))) == [value]


def test_option_letters():
    assert [letter_index(label) for label in ("أ", "ا", "(إ)", "أ.", "\u200fأ", "a", " A) ")] == [0] * 7
    assert [letter_index(label) for label in ("ب ", "ج", "د", "هـ", "ه", "E")] == [1, 2, 3, 4, 4, 4]
    assert [letter_index(label) for label in ("أعتقد", "بلى", "أ ب", "", "1", "And")] == [None] * 6


@given(st.text("ابتةىأَُّ ،؟.ـ٤2aT", min_size=1).filter(str.strip))
def test_an_identical_answer_gets_full_marks(text):
    assert overlap(text, ["شيء آخر", text]) == (1, 1)


def test_overlap_by_hand():
    assert overlap("القَاهِرَة.", ["قاهرة"]) == overlap("The Nile", ["nile"]) == overlap("احمد", ["أحمد"]) == (1, 1)
    assert overlap("في مدينة القاهرة", ["القاهرة"]) == (pytest.approx(2 * (1 / 3) / (1 / 3 + 1)), 0)
    assert overlap("على", ["علي"]) == overlap("", ["علي"]) == (0, 0)


@pytest.mark.parametrize(("written", "reference"), [("نعم", "نعم"), ("وُلد عام ١٩٥٤، في مصر", "وُلد عام 1954، في مصر")])
def test_an_identical_translation_gets_full_marks(written, reference):
    metrics = grade_translation("t", [Item("", (reference,))], [written]).metrics
    assert [metrics["bleu"][0], metrics["chrf"][0]] == pytest.approx([100, 100])


def test_bleu_and_chrf_are_sacrebleus():
    references = arabic_documents(20)
    texts = [" ".join(word for at, word in enumerate(text.split()) if at % 5) for text in references]
    found = statistics.translation_quality("t", texts, references)
    assert found["bleu"][0] == pytest.approx(sacrebleu.corpus_bleu(texts, [references], tokenize="intl").score)
    assert found["chrf"][0] == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score)
    assert 0 < statistics.standard_error(found["bleu"]) < 5


def test_macro_f1_is_scikit_learns():
    gold, chosen = np.random.default_rng(0).choice([0, 1, 3, 4], (2, 60), p=[0.7, 0.2, 0.07, 0.03]).tolist()
    assert statistics.macro_f1("t", gold, chosen)[0] == pytest.approx(100 * f1_score(gold, chosen, average="macro"))


def test_subsets_count_the_same_and_the_error_is_the_binomial_one():
    estimate = statistics.percentage("t", [1] * 90 + [0] * 10 + [1] * 200 + [0] * 200, ["a"] * 100 + ["b"] * 400)
    assert estimate[0] == pytest.approx(70)
    assert statistics.standard_error(estimate) == pytest.approx(50 * (0.09 / 100 + 0.25 / 400) ** 0.5, rel=0.08)


def test_a_subset_is_random_and_grows_with_its_limit():
    small, large = statistics.pick("t", 1000, 10), statistics.pick("t", 1000, 50)
    assert len(small) == 10 and set(small) < set(large) and max(small) > 100


def test_the_average_reproduces_table_5():
    row = {"alghafa": 67.17, "arabic_mmlu": 64.85, "exams": 52.89, "madinah_qa": 48.79, "aratrust": 85.36}
    row |= {"alrage": 63.71, "mmlu_ht": 55.25}
    members = [
        Score(name, "ar", {"score": np.array([row[name]])}, 10 * at)
        for at, name in enumerate(SUITES["oall_v2"].members)
    ]
    whole = average("oall_v2", members, [])
    assert (round(whole.headline[0], 2), whole.subset) == (62.57, False)
    assert average("oall_v2", members[1:], ["alghafa"]).subset


def test_an_english_loss_is_flagged_beyond_the_paired_noise():
    def score(values, language="en", **more):
        return [Score("t", language, {"acc": statistics.percentage("t", values)}, len(values), **more)]

    before = [1] * 500 + [0] * 500
    steady = [0] * 15 + before[15:]  # less than the score's own standard error, but all one way
    churned = [0] * 100 + before[100:-85] + [1] * 85  # the same loss, among changes both ways
    (loss,) = english_losses(score(before), score(steady))
    assert (loss.loss, loss.noise) == (pytest.approx(1.5), pytest.approx(200 * (0.015 * 0.985 / 1000) ** 0.5, rel=0.1))
    assert not english_losses(score(before), score(churned))
    assert not english_losses(score(steady), score(before))
    assert not english_losses(score(before, "ar"), score(steady, "ar"))
    assert english_losses(score(steady, higher_is_better=False), score(before, higher_is_better=False))


def test_languages():
    texts = {"ar": "ترجم: The river rises", "en": "The river rises.", "other": "La rivière naît près d'ici"}
    assert {language_of([text]): text for text in texts.values()} == texts

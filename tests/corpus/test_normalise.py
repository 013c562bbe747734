import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ara.corpus.normalise import normalise

FATHA, DAMMA, SHADDA, MADDA, HAMZA, HAMZA_BELOW = "\u064e\u064f\u0651\u0653\u0654\u0655"
TRICKY = (
    "اويبهلـ \n.a\u200f\u200d\x00\ufefb\ufe71\ufe76\ufdfa\u0670\u06e7" + FATHA + SHADDA + MADDA + HAMZA + HAMZA_BELOW
)
texts = st.text(TRICKY) | st.text(st.sampled_from(TRICKY) | st.characters())


@pytest.mark.parametrize(
    ("given_text", "expected"),
    [
        ("\ufefb", "لا"),
        ("ﺍﻟﻌﺮﺑﻴﺔ ﷲ", "العربية الله"),
        ("كت\ufe76ب", f"كت{FATHA}ب"),
        ("مر\u200fح\u061cبا", "مرحبا"),
        ("\ufeff\u202bسلام\u202c\x00\u2066!\u2069", "سلام!"),
        ("العـــربيـة جميـل\u200fـة جداـــ", "العربية جميلة جداـ"),
        ("جميلـــ", "جميل"),
        (f"كـ{FATHA}ـتب", f"ك{FATHA}تب"),
        ("قال ـــ رحمه الله", "قال ـ رحمه الله"),
        (f"ا{HAMZA}حمد ا{MADDA}من مسو{HAMZA}ول ا{HAMZA_BELOW}لى", "أحمد آمن مسؤول إلى"),
        (f"ا{FATHA}{HAMZA}ب", f"أ{FATHA}ب"),
    ],
)
def test_safe_profile_mends(given_text, expected):
    assert normalise(given_text) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"رب{SHADDA}{FATHA}",
        f"رب{FATHA}{SHADDA}",
        "المساحة x² و½ و ﬁ",
        "على علي أحمد احمد مدرسة ٤٢ ۴۲",
        "أسرة 👨\u200d👩\u200d👧 ❤\ufe0f",
        "می\u200cخواهم",
        "عام 1436هـ بـ«الرياض» والـ20",
        f"شَيْـ\u064b{HAMZA}ا",
        "النبي ﷺ ﴿آية﴾ ﷽",
        "سطر\r\n\tآخر  هنا\u2028",
        "English\u200e with\x1b[0m marks\u00ad and e\u0301",
    ],
)
def test_safe_profile_leaves(text):
    assert normalise(text) == text


def test_strict_profile_keeps_words_and_lines_alone():
    assert (
        normalise(" قَالَ: «مـرحـبًا،يا ﻋﺎﻟﻢ!» 😀 \r\n\nعام 1436هـ (v2).", "strict") == "قال مرحبا يا عالم\nعام 1436ه v2"
    )


def test_no_profile_changes_nothing():
    assert normalise("\ufefb\u200f", "none") == "\ufefb\u200f"


def test_letter_forms_expand_as_unicode_says():
    forms = [chr(code) for code in [*range(0xFB50, 0xFDFA), *range(0xFE80, 0xFEFD)] if chr(code).isalpha()]
    assert [normalise(form) for form in forms] == [unicodedata.normalize("NFKC", form).lstrip() for form in forms]


def test_every_decomposed_arabic_letter_is_composed():
    letters = [chr(code) for code in range(0x600, 0x900) if len(unicodedata.normalize("NFD", chr(code))) > 1]
    assert len(letters) == 8
    assert [normalise(unicodedata.normalize("NFD", letter)) for letter in letters] == letters


@settings(max_examples=600)
@given(texts, st.sampled_from(["safe", "strict"]))
def test_a_second_run_changes_nothing(text, profile):
    once = normalise(text, profile)
    assert normalise(once, profile) == once


@given(st.text("اويب " + FATHA + DAMMA + SHADDA + MADDA + HAMZA + HAMZA_BELOW))
def test_composing_keeps_the_meaning_and_the_order_of_vowel_marks(text):
    def vowels(text):
        return [mark for mark in text if mark in FATHA + DAMMA + SHADDA]

    assert unicodedata.normalize("NFD", normalise(text)) == unicodedata.normalize("NFD", text)
    assert vowels(normalise(text)) == vowels(text)

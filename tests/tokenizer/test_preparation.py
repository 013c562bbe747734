"""The normaliser inside tokenizer.json, against the one that `clean` runs."""

import functools
import gzip
import json
import unicodedata
from itertools import islice

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.corpus.alphabet import expansions
from megatron_ara.corpus.normalise import normalise
from megatron_ara.tokenizer.preparation import normaliser_steps, save_prepared
from megatron_ara.tokenizer.rules import from_rules
from tests.encoder.masked.small import build_tokenizer

PROFILES = ["safe", "strict"]
PARTS = [*"كتباهلو", *"ـــَُ", "ا\u0654", "ﻻ", "ﻛَ", "ﰲ", "ﷲ", "ﷺ", *"\u200f\u200d\u00ad\0", *"  \n\t،.«x²٤4é😀"]
MESSY = "«قَالَ\u200f ﺍﻟﻄﺎﻟﺐ:  الكتـــاب [unused0] جَمِيلٌ!»"


@functools.cache
def rules(profile):
    return from_rules({"normalizer": {"type": "Sequence", "normalizers": normaliser_steps(profile)}}).normalizer


def same(text, profile):
    """Up to the NFC that ModernBERT applies next, and the one space that strict leaves at the start."""
    found, expected = (
        unicodedata.normalize("NFC", one) for one in (rules(profile).normalize_str(text), normalise(text, profile))
    )
    return (found.lstrip(" \n") if profile == "strict" else found) == expected


@pytest.mark.parametrize("profile", PROFILES)
@settings(max_examples=400)
@given(st.lists(st.sampled_from(PARTS), max_size=14), st.booleans())
def test_any_arabic_text_is_prepared_as_clean_does(profile, parts, first):
    assert same("ب" + "".join(parts) if first else "".join(parts) + " ب", profile)


@pytest.mark.parametrize("profile", PROFILES)
def test_so_is_every_presentation_form(profile):
    assert [form for form in map(chr, expansions()) if not same(f"ب{form} {form}\u064e و", profile)] == []


@pytest.mark.parametrize("profile", PROFILES)
def test_so_are_real_documents(real_data, profile):
    for file in (real_data / "corpus").glob("ar_*.jsonl.gz"):
        with gzip.open(file) as lines:
            assert all(same(json.loads(line)["text"][:2000], profile) for line in islice(lines, 100))


@pytest.mark.parametrize("profile", PROFILES)
def test_transformers_applies_it_and_points_into_the_original(tmp_path, profile):
    base = build_tokenizer(tmp_path / "base")
    save_prepared(base, profile, tmp_path / "prepared")
    (tmp_path / "prepared" / "config.json").write_text('{"model_type": "modernbert"}')
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "prepared"), MESSY.lstrip("«")
    encoded = tokenizer(text)
    assert encoded.input_ids == base.tokenizer.encode(normalise(text, profile)).ids != base.tokenizer.encode(text).ids
    words = [text[slice(*encoded.word_to_chars(word))].strip() for word in sorted({*encoded.word_ids()} - {None})]
    assert {"ﺍﻟﻄﺎﻟﺐ", "الكتـــاب"} <= set(words)
    assert tokenizer.get_vocab() == base.tokenizer.get_vocab()

    plain = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    assert tokenizer("في [MASK] البيت").input_ids == plain("في [MASK] البيت").input_ids
    assert tokenizer("«!»").input_ids[-1] == base.eos


def test_it_is_added_once(tmp_path):
    save_prepared(build_tokenizer(tmp_path / "base"), "strict", tmp_path / "once")
    save_prepared(Vocabulary(tmp_path / "once"), "strict", tmp_path / "twice")
    assert Vocabulary(tmp_path / "twice").sha256 == Vocabulary(tmp_path / "once").sha256

import functools

import pytest

from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.config.tokenizer import Extension
from megatron_ara.corpus.reader import Corpus
from megatron_ara.tokenizer.extend import extend_tokenizer
from tests.tokenizer.bases import arabic_documents, build_base, write_corpus


@pytest.fixture(scope="session")
def arabic_file(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "arabic.jsonl", arabic_documents())


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    return functools.cache(lambda kind: build_base(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def extended(tmp_path_factory, arabic_file, base_of):
    """extended(kind, **settings) gives (the extended vocabulary, the summary)."""

    @functools.cache
    def extend(kind, new_tokens=400, **settings):
        out, settings = tmp_path_factory.mktemp("extended"), Extension(new_tokens=new_tokens, **settings)
        summary = extend_tokenizer([Corpus((str(arabic_file),))], base_of(kind), out, settings)
        return Vocabulary(out), summary

    return extend

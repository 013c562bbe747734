import pytest

from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.config.tokenizer import Extension
from megatron_ara.tokenizer.extend import extend_tokenizer
from tests.embeddings.models import write_corpus
from tests.tokenizer.bases import arabic_documents, build_base


@pytest.fixture(scope="session")
def arabic(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "ar.jsonl", arabic_documents())


@pytest.fixture(scope="session")
def extension(tmp_path_factory, arabic):
    """(base, extended) for a kind of base."""

    def build(kind="smollm2", new_tokens=100):
        folder = tmp_path_factory.mktemp(kind)
        base = build_base(kind, folder / "base")
        extend_tokenizer([arabic], base, folder / "extended", Extension(new_tokens=new_tokens))
        return base, Vocabulary(folder / "extended")

    return build


@pytest.fixture(scope="session")
def vocabularies(extension):
    return extension()

from collections import Counter

import pytest

from megatron_ara.corpus.reader import Corpus
from megatron_ara.tokenizer.sample import MOST_FILES, sample_texts
from tests.tokenizer.bases import write_corpus


def corpus(folder, documents_by_file, **settings):
    """Documents of 100 bytes that name their corpus, file and place."""
    for file, documents in enumerate(documents_by_file):
        texts = (f"{folder.name} {file} {number} ".ljust(100, "x") for number in range(documents))
        write_corpus(folder / f"part[{file}].jsonl", texts)
    return Corpus((str(folder),), **settings)


def bytes_by(texts, fields):
    sizes = Counter()
    for text in texts:
        sizes[" ".join(text.split()[:fields])] += len(text.encode())
    return sizes


def test_what_fits_is_taken_whole(tmp_path):
    corpora = [corpus(tmp_path / "web", [300, 5, 0]), corpus(tmp_path / "verse", [20])]
    assert sorted(sample_texts(corpora, 32_500)) == sorted(text for each in corpora for text in each.texts())


def test_corpora_and_files_get_equal_shares_and_pass_on_what_they_leave(tmp_path):
    corpora = [corpus(tmp_path / "web", [9000, 3000]), corpus(tmp_path / "news", [4000]), corpus(tmp_path / "v", [200])]
    sizes = bytes_by(sample_texts(corpora, 220_000), 2)
    assert sizes == {"web 0": 50_000, "web 1": 50_000, "news 0": 100_000, "v 0": 20_000}


def test_a_large_file_is_read_beyond_its_head(tmp_path):
    texts = list(sample_texts([corpus(tmp_path / "web", [9000])], 10_000))
    assert len(texts) == 100
    assert int(texts[-1].split()[2]) > 700


def test_few_of_many_files_are_opened_and_the_seed_picks_them(tmp_path):
    many = [corpus(tmp_path / "web", [30] * (MOST_FILES + 44))]
    first, again, other = (bytes_by(sample_texts(many, 50_000, seed), 2) for seed in (0, 0, 1))
    assert first == again != other
    assert first.total() == 50_000
    assert len(first) < 100


@pytest.mark.parametrize("budget", [1, 2, 5, 1001])
def test_a_long_document_is_cut_at_a_character(tmp_path, budget):
    book = Corpus((str(write_corpus(tmp_path / "book.jsonl", ["ب" * 5000])),))
    assert "".join(sample_texts([book], budget)) == "ب" * (budget // 2)


def test_held_out_documents_are_never_sampled(tmp_path):
    half = corpus(tmp_path / "web", [200], held_out=0.5)
    assert list(sample_texts([half], 10**6)) == list(half.texts())
    assert 50 < len(list(half.texts())) < 150

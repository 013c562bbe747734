import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ara.common.errors import UserError
from megatron_ara.common.weights import Weights
from megatron_ara.config.embeddings import Embeddings
from megatron_ara.embeddings import word_vectors
from megatron_ara.embeddings.dictionary import read_dictionary
from megatron_ara.embeddings.wechsel import align, nearest, neighbour_blends
from tests.embeddings.models import HEAD, INPUT, initialise, save_model, write_corpus
from tests.tokenizer.bases import ENGLISH

PAIRS = [("river", "نهر"), ("in", "في"), ("old market", "سوق قديم"), ("DNA", "DNA"), ("to", "إلى"), ("the", "من")]
TSV = "".join(f"{english}\t{arabic}\n" for english, arabic in PAIRS)


class Words(dict):
    def get_word_id(self, word):
        return 0 if word in self else -1

    def get_word_vector(self, word):
        return self[word]


@given(st.integers(1, 700), st.integers(1, 12))
@settings(max_examples=30)
def test_nearest_equals_a_full_sort(size, count):
    torch.manual_seed(size)
    queries, keys, count = torch.rand(520, 4), torch.randn(size, 4) - 3, min(count, size)  # below the padding's zeros
    values, ids = nearest(queries, keys, count)
    torch.testing.assert_close(values, (queries @ keys.T).sort(descending=True).values[:, :count])
    torch.testing.assert_close(values, (queries @ keys.T).gather(1, ids))


def test_align_recovers_a_rotation():
    torch.manual_seed(0)
    vectors, rotation = torch.randn(30, 5), torch.linalg.qr(torch.randn(5, 5)).Q
    english = Words({f"word{number}": row.numpy() for number, row in enumerate(vectors)})
    arabic = Words({f"كلمة{number}": row.numpy() for number, row in enumerate(vectors @ rotation)})
    dictionary = [(f"Word{number}", f"كلمة{number}") for number in range(40)]
    torch.testing.assert_close(align(english, arabic, dictionary), rotation)
    assert align(arabic, english, dictionary) is None


@pytest.mark.parametrize(("weighting", "first"), [("softmax", 1 / (1 + np.exp(-2))), ("cosine", 0.8 / 1.4)])
def test_weights_by_hand(weighting, first):
    old, new = torch.tensor([[3.0, 4], [-1, 0], [8, 6]]), torch.tensor([[2.0, 0], [0, 0]])
    chosen = Embeddings(method="wechsel", dictionary="words.tsv", neighbours=2, weighting=weighting)
    known, unknown = neighbour_blends(new, old, chosen)
    assert dict(known) == pytest.approx({2: first, 0: 1 - first}, abs=1e-6) and unknown == []


@pytest.mark.parametrize(
    "text",
    [
        TSV,
        "\ufeff" + TSV.replace("\n", "\r\n"),
        "My words\n\nEnglish\tArabic\n" + TSV + "\t\n",
        "English,Arabic\n" + "".join(f'"{english}", {arabic}\n' for english, arabic in PAIRS),
        "".join(f"{arabic};{english};\n" for english, arabic in PAIRS),
        "id,Arabic,kind,English\n" + "".join(f"7,{arabic},noun,{english}\n" for english, arabic in PAIRS),
    ],
)
def test_a_dictionary_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "words").write_bytes(text.encode())
    assert read_dictionary(tmp_path / "words") == PAIRS


@pytest.mark.parametrize("content", [b"", ENGLISH.encode(), TSV.encode("windows-1256"), "هذا نص عادي".encode()])
def test_what_is_no_dictionary_is_refused(tmp_path, content):
    (tmp_path / "words").write_bytes(content)
    with pytest.raises(UserError, match="dictionary"):
        read_dictionary(tmp_path / "words")


@pytest.fixture
def job(vocabularies, tmp_path, monkeypatch):
    monkeypatch.setattr(word_vectors, "BUCKETS", 2000)
    (tmp_path / "words.tsv").write_text(TSV, encoding="utf-8")
    english = write_corpus(tmp_path / "en.jsonl", [ENGLISH] * 60)
    return save_model(vocabularies[0], tmp_path / "base", tied=False), english, tmp_path / "words.tsv"


def test_vectors_from_a_file_and_the_hub_fill_both_matrices(job, vocabularies, arabic, cli, tmp_path, monkeypatch):
    (base, extended), (model, english, dictionary) = vocabularies, job
    word_vectors.train_vectors([english], "English").save_model(str(tmp_path / "en.bin"))
    word_vectors.train_vectors([arabic], "Arabic").save_model(str(tmp_path / "ar.bin"))
    hub = {("owner/arabic", "model.bin"): tmp_path / "ar.bin"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *address: hub[address])
    status, printed, _ = cli(
        *("init-embeddings", "--model", model, "--tokenizer", extended.folder, "--out", tmp_path / "out", "--json"),
        *("--method", "wechsel", "--dictionary", dictionary, "--neighbours", 1),
        *("--english-vectors", tmp_path / "en.bin", "--arabic-vectors", "hf://owner/arabic"),
    )
    assert status == 0
    covered, trained = json.loads(printed)["covered"], Weights(tmp_path / "out")

    # With one neighbour, a covered token copies the same old token in both matrices.
    rows = torch.cat([trained[INPUT], trained[HEAD]], 1)
    old = torch.cat([Weights(model)[INPUT], Weights(model)[HEAD]], 1)
    assert torch.equal(rows[: base.size], old)
    assert (rows[base.size :, None] == old).all(2).any(1).sum() == covered > 50


def test_vectors_are_trained_when_none_are_given(job, vocabularies, arabic, tmp_path):
    model, english, dictionary = job
    summary, grown = initialise(
        model, vocabularies[1], tmp_path / "out", [arabic], [english], method="wechsel", dictionary=dictionary
    )
    assert summary.covered > 50 and grown[INPUT].isfinite().all()


def test_missing_or_unusable_vectors_are_named(job, vocabularies, arabic, tmp_path):
    model, english, dictionary = job
    word_vectors.train_vectors([english], "English", 8).save_model(str(tmp_path / "8.bin"))
    word_vectors.train_vectors([arabic], "Arabic", 9).save_model(str(tmp_path / "9.bin"))
    for other, vectors, message in [
        ([], {}, "needs English word vectors"),
        ([write_corpus(tmp_path / "few.jsonl", ["one word"])], {}, "too little English text"),
        ([], {"english_vectors": dictionary}, "not a readable fastText"),
        ([], {"english_vectors": tmp_path / "8.bin", "arabic_vectors": tmp_path / "9.bin"}, "must match"),
        ([], {"english_vectors": tmp_path / "9.bin"}, "not swapped"),
    ]:
        chosen = {"method": "wechsel", "dictionary": dictionary} | vectors
        with pytest.raises(UserError, match=message):
            initialise(model, vocabularies[1], tmp_path / "out", [arabic], other, **chosen)

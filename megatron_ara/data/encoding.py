"""Texts to token ids: natively where the tokenizer allows it, and through `tokenizers` otherwise."""

from dataclasses import dataclass

from megatron_ara._shards import Records, Tokens
from megatron_ara.common.vocabulary import Vocabulary


@dataclass(frozen=True)
class Framing:
    """What goes around each document, and how wide an id is stored."""

    bos: int | None
    eos: int | None
    id_bytes: int

    @classmethod
    def of(cls, vocabulary: Vocabulary, append_eos: bool = True) -> "Framing":
        return cls(vocabulary.bos, vocabulary.eos if append_eos else None, 2 if vocabulary.size <= 2**16 else 4)


class LibraryEncoder:
    def __init__(self, vocabulary: Vocabulary, framing: Framing) -> None:
        self._tokenizer, self._id_bytes = vocabulary.tokenizer, framing.id_bytes
        self._before, self._after = ([] if token is None else [token] for token in (framing.bos, framing.eos))

    def encode(self, records: Records, held_out: bool) -> Tokens:
        # A batch releases the GIL, and a batch of one stays on this thread.
        batches = (
            self._tokenizer.encode_batch_fast([text], add_special_tokens=False) for text in records.texts(held_out)
        )
        return Tokens([self._before + batch[0].ids + self._after for batch in batches], self._id_bytes)


Encoder = LibraryEncoder


def best_encoder(vocabulary: Vocabulary, framing: Framing) -> Encoder:
    return LibraryEncoder(vocabulary, framing)

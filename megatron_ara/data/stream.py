"""A source as an endless stream of tokens: its documents, shuffled anew in each epoch.

The shuffle is computed, not stored, so a cursor of two numbers finds any point of a run at once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatron_ara.data.shards import Shards

Indices = NDArray[np.int64]


class Cursor(NamedTuple):
    documents: int = 0  # finished so far, over all epochs
    offset: int = 0  # tokens taken from the next one


class Span(NamedTuple):
    document: int
    start: int
    stop: int


def shuffled(places: Indices, size: int, key: str) -> Indices:
    """The items at `places` of a permutation of range(size): a Feistel network, walked until it lands in range."""
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = [np.uint64(xxhash.xxh3_64_intdigest(key.encode(), seed=number)) for number in range(6)]
    items = places.astype(np.uint64)
    walking = np.arange(len(items))
    while len(walking):
        left, right = items[walking] >> half, items[walking] & mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        items[walking] = (left << half) | right
        walking = walking[items[walking] >= size]
    return items.astype(np.int64)


@dataclass(frozen=True)
class Stream:
    shards: Shards
    documents: range  # of the shards
    tokens: int  # in one epoch; above zero
    key: str  # decides the order

    @property
    def fingerprint(self) -> str:
        return f"{self.shards.fingerprint[:16]}:{self.documents.start}-{self.documents.stop}"

    def take(self, cursor: Cursor, sequences: int, length: int) -> tuple[list[list[Span]], Cursor]:
        """The next sequences of exactly `length` tokens, and the cursor after them."""
        rows: list[list[Span]] = []
        row: list[Span] = []
        room, (finished, offset) = length, cursor
        while len(rows) < sequences:
            expected = (sequences - len(rows)) * length * len(self.documents) // self.tokens
            for document, size in self.upcoming(finished, expected + 8):
                while offset < size and len(rows) < sequences:
                    stop = min(size, offset + room)
                    row.append(Span(document, offset, stop))
                    room, offset = room - (stop - offset), stop
                    if not room:
                        rows.append(row)
                        row, room = [], length
                if offset < size:
                    break
                finished, offset = finished + 1, 0
        return rows, Cursor(finished, offset)

    def upcoming(self, finished: int, most: int) -> list[tuple[int, int]]:
        """The next documents of the current epoch, with their lengths."""
        epoch, place = divmod(finished, len(self.documents))
        places = np.arange(place, min(place + most, len(self.documents)))
        documents = self.documents.start + shuffled(places, len(self.documents), f"{self.key}/{epoch}")
        return list(zip(documents.tolist(), self.shards.lengths(documents).tolist(), strict=True))

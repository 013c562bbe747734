"""Pretraining's objective: predict the next token of packed documents, drawn from a staged mixture."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from megatron_ara.common.files import digest
from megatron_ara.common.logs import Json
from megatron_ara.data.mixture import take_turns
from megatron_ara.data.packing import Row
from megatron_ara.data.pose import skip_positions
from megatron_ara.data.sources import SourceStreams, read_row
from megatron_ara.data.stream import Cursor, Span
from megatron_ara.engine.job import Draw


@dataclass(frozen=True)
class Mixture:
    weights: dict[str, float]
    seq_len: int
    sequences: int  # in a batch
    pose: int | None = None  # the context that skipped positions reach


@dataclass(frozen=True)
class NextToken:
    streams: Mapping[str, SourceStreams]
    stages: Sequence[Mixture]
    held_out_tokens: int  # of each source
    measures: ClassVar = ("loss",)
    sums_log_probs: ClassVar = True

    @property
    def sources(self) -> list[str]:
        return sorted(self.streams)

    def draw(self, stage: int, position: Json, share: slice) -> Draw:
        """Every rank lays out the whole batch from the documents' lengths, and reads the tokens of its own rows.

        A cursor is filed under its source's name and content, so it is never applied to other text.
        """
        mixture, cursors = self.stages[stage], dict(position.get("cursors", {}))
        taken = Counter(position["taken"] if position.get("stage") == stage else {})
        turns = take_turns(mixture.weights, taken, mixture.sequences)
        spans = {}
        for name, count in Counter(turns).items():
            stream = self.streams[name].train
            key = f"{name}/{stream.fingerprint}"
            spans[name], cursor = stream.take(Cursor(*cursors.get(key, ())), count, mixture.seq_len)
            cursors[key] = list(cursor)
        upcoming = {name: iter(rows) for name, rows in spans.items()}
        batch = [(name, next(upcoming[name])) for name in turns]
        return Draw(
            rows=[self._row(name, row, mixture) for name, row in batch[share]],
            position={"stage": stage, "taken": dict(taken + Counter(turns)), "cursors": cursors},
            tokens={name: len(rows) * mixture.seq_len for name, rows in spans.items()},
            documents={name: sorted({span.document for row in rows for span in row}) for name, rows in spans.items()},
        )

    def _row(self, name: str, spans: list[Span], mixture: Mixture) -> Row:
        stream = self.streams[name].train
        row = read_row(name, stream.shards, spans)
        if not mixture.pose:
            return row
        return skip_positions(
            row, mixture.seq_len, mixture.pose, seed=int(digest([stream.key, list(map(list, spans))]), 16)
        )

    def held_out(self, share: slice) -> list[Row]:
        """At the shortest stage's length, so that one source's losses compare across all stages."""
        length = min(stage.seq_len for stage in self.stages)
        sample = [
            (name, source.held_out.shards, spans)
            for name, source in sorted(self.streams.items())
            if source.held_out
            for spans in source.held_out_spans(self.held_out_tokens, length)
        ]
        return [read_row(*row) for row in sample[share]]

    def score(self, row: Row, log_probs: torch.Tensor) -> tuple[torch.Tensor, int]:
        return -log_probs.sum()[None], row.targets

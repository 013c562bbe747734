"""Bits per byte: the cost of a text to a model, comparable between vocabularies."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_ara.common.errors import UserError
from megatron_ara.common.models import load_causal_model
from megatron_ara.common.progress import progress
from megatron_ara.common.vocabulary import Vocabulary

WINDOW = 2048  # tokens of context; a longer document is scored window by window
BATCH_TOKENS = 2048
LOGIT_ROWS = 256


def bits_per_byte(model: Path, texts: Mapping[str, Iterable[str]], window: int = WINDOW) -> dict[str, float]:
    """Score each named set of documents. Every document starts from BOS or, without one, from the end token."""
    vocabulary = Vocabulary.load(model)
    network = load_causal_model(model)
    window = min(window, network.config.max_position_embeddings)
    start = vocabulary.eos if vocabulary.bos is None else vocabulary.bos
    scores = {}
    for name, documents in texts.items():
        nats, size = 0.0, 0
        with progress(f"Scoring {name}", None) as advance:
            for group in _groups(documents):
                encodings = vocabulary.tokenizer.encode_batch_fast(group, add_special_tokens=False)
                size += sum(len(text.encode()) for text in group)
                for batch in _batches([[start, *encoding.ids] for encoding in encodings], window):
                    nats += _nats(network, batch, vocabulary.size)
                    advance(1)
        if not size:
            raise UserError(f"{name} holds no text to score")
        scores[name] = nats / math.log(2) / size
    return scores


def _groups(documents: Iterable[str], characters: int = 1 << 20) -> Iterator[list[str]]:
    group: list[str] = []
    held = 0
    for text in documents:
        group.append(text)
        held += len(text)
        if held >= characters:
            yield group
            group, held = [], 0
    yield group


def _batches(documents: list[list[int]], window: int) -> Iterator[list[list[int]]]:
    """Windows that share one token with the one before, batched by length so that little is padding."""
    windows = [ids[at : at + window + 1] for ids in documents for at in range(0, len(ids) - 1, window)]
    windows.sort(key=len, reverse=True)
    while windows:
        rows = max(1, BATCH_TOKENS // len(windows[0]))
        yield windows[:rows]
        del windows[:rows]


@torch.inference_mode()
def _nats(network: Any, batch: list[list[int]], vocabulary_size: int) -> float:
    rows = [torch.tensor(ids) for ids in batch]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(network.device)
    # Padding follows the text, so causal attention never sees it.
    hidden = network.base_model(ids[:, :-1].clamp(min=0), use_cache=False).last_hidden_state
    scored = ids[:, 1:] >= 0
    head = network.get_output_embeddings()
    pieces = zip(hidden[scored].split(LOGIT_ROWS), ids[:, 1:][scored].split(LOGIT_ROWS), strict=True)
    cross_entropy = torch.nn.functional.cross_entropy
    return sum(float(cross_entropy(head(h)[:, :vocabulary_size].float(), y, reduction="sum")) for h, y in pieces)

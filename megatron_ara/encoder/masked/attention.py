"""Two-way attention within each of several texts that lie end to end."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

TILE = 128  # queries that are scored together

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Queries, keys and values as [tokens, heads, head size], to the same shape."""


class Tile(NamedTuple):
    queries: slice
    keys: slice  # all that any of the queries may see
    bias: torch.Tensor  # minus infinity where one of them may not


def packed_attention(offsets: Sequence[int], reach: int | None, device: torch.device, dtype: torch.dtype) -> Attend:
    """`offsets` are where each text starts, then the length. A token sees `reach` others on each side, or all."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        from torch.nn.attention.varlen import varlen_attn

        starts = sent(np.array(offsets, np.int32), device)
        longest = max(stop - start for start, stop in pairwise(offsets))
        window = (-1, -1) if reach is None else (reach, reach)
        flash: Any = varlen_attn
        return partial(flash, cu_seq_q=starts, cu_seq_k=starts, max_q=longest, max_k=longest, window_size=window)
    tiles = list(_tiles(offsets, offsets[-1] if reach is None else reach, device, dtype))
    return partial(_TiledAttention.apply, tiles)


def sent(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy does not wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _tiles(offsets: Sequence[int], reach: int, device: torch.device, dtype: torch.dtype) -> Iterator[Tile]:
    """Short texts share a tile, and a long one is cut into several."""
    text_of = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    places, start = np.arange(offsets[-1]), 0
    while start < offsets[-1]:
        stop = min(start + TILE, offsets[-1])
        if stop < offsets[-1] and offsets[text_of[stop]] > start:
            stop = offsets[text_of[stop]]
        first, last = offsets[text_of[start]], offsets[text_of[stop - 1] + 1]
        queries, keys = slice(start, stop), slice(max(first, start - reach), min(last, stop + reach))
        seen = (text_of[queries, None] == text_of[keys]) & (abs(places[queries, None] - places[keys]) <= reach)
        yield Tile(queries, keys, sent(np.where(seen, 0, -np.inf), device).to(dtype))
        start = stop


class _TiledAttention(torch.autograd.Function):
    """Plain products on tiles that stay in the cache: on a CPU in BF16, several times the rate of torch's kernel."""

    @staticmethod
    def forward(ctx: Any, tiles: list[Tile], *inputs: torch.Tensor) -> torch.Tensor:
        queries, keys, values = (one.transpose(0, 1) for one in inputs)
        scale, attended, weights = queries.shape[-1] ** -0.5, [], []
        for tile in tiles:
            scores = torch.baddbmm(tile.bias, queries[:, tile.queries], keys[:, tile.keys].mT, alpha=scale)
            weights.append(scores.softmax(-1))
            attended.append((weights[-1] @ values[:, tile.keys]).transpose(0, 1))
        ctx.tiles = tiles
        ctx.save_for_backward(queries, keys, values, *weights)
        return torch.cat(attended)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        queries, keys, values, *weights = ctx.saved_tensors
        found = gradient.new_zeros(3, *gradient.shape)
        to_queries, to_keys, to_values = found.transpose(1, 2)
        scale = queries.shape[-1] ** -0.5
        for tile, shares in zip(ctx.tiles, weights, strict=True):
            pull = gradient[tile.queries].transpose(0, 1)
            to_scores = torch._softmax_backward_data(pull @ values[:, tile.keys].mT, shares, -1, shares.dtype)
            to_queries[:, tile.queries].add_(to_scores @ keys[:, tile.keys], alpha=scale)
            to_keys[:, tile.keys].add_(to_scores.mT @ queries[:, tile.queries], alpha=scale)
            to_values[:, tile.keys].add_(shares.mT @ pull)
        return None, *found

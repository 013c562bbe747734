"""A masked language model's loss on pieces of text, and its gradient."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding, linear

from megatron_ara.data.packing import IGNORED, Piece, pack, padded_length
from megatron_ara.encoder.family import BY_TOKEN, EMBEDDING, OUTPUT, OUTPUT_BIAS
from megatron_ara.encoder.packed_attention import sent
from megatron_ara.encoder.packed_network import PackedNetwork, Tensors
from megatron_ara.engine.accumulation import add_product
from megatron_ara.engine.head import SLICE_LOGITS, PlainSoftmax, Slice

PASS_TOKENS = {"cpu": 1024, "cuda": 16_384}  # in one forward pass: stays in a CPU's cache; keeps a GPU busy


class PackedModel:
    """Computes with rounded copies of the FP32 `masters`. Gradients are added to the `grad` of those that have one."""

    def __init__(self, config: Any, masters: Tensors, dtype: torch.dtype, recompute: int = 0) -> None:
        self._embedding, self._bias = masters[EMBEDDING], masters.get(OUTPUT_BIAS)
        self._output_name = OUTPUT if OUTPUT in masters else EMBEDDING
        self._masters = masters
        self._working = {name: one.detach().to(dtype if one.ndim == 2 else one.dtype) for name, one in masters.items()}
        for name, master in masters.items():
            if master.grad is not None and name not in BY_TOKEN:
                _pass_gradient_on(self._working[name], master.grad)
        self._network = PackedNetwork(config, self._working, recompute)

    @torch.no_grad()
    def refresh(self) -> None:
        """After the masters have changed."""
        rounded = [name for name, one in self._working.items() if one.dtype != torch.float32]
        if rounded:
            torch._foreach_copy_([self._working[name] for name in rounded], [self._masters[name] for name in rounded])

    @torch.no_grad()
    def losses(self, pieces: Sequence[Piece], learn: bool = False) -> torch.Tensor:
        """The loss of each label in turn. To `learn` is to add the gradient of their sum.

        The places of the labels are found on the host, so nothing here waits for a GPU.
        """
        packed, device = pack(pieces, 1, padded_length(pieces, 1)), self._embedding.device
        labelled = np.flatnonzero(packed.labels != IGNORED)
        if not len(labelled):
            return torch.zeros(0, device=device)
        arrays = (packed.inputs, packed.positions, labelled, packed.labels[labelled])
        ids, positions, places, labels = (sent(one, device) for one in arrays)
        rows = embedding(ids, self._embedding).requires_grad_(learn)
        with torch.set_grad_enabled(learn):
            states = self._network.states(rows, packed.offsets, positions, places)
        slices = list(self._logits(states))
        losses, normaliser = _cross_entropy(slices, labels)
        if learn:
            states.backward(self._through_output(states, slices, labels, normaliser))
            assert self._embedding.grad is not None and rows.grad is not None
            self._embedding.grad.index_put_((ids,), rows.grad, accumulate=True)
        return losses

    def _logits(self, states: torch.Tensor) -> Iterator[Slice]:
        """A slice of the vocabulary at a time, so that they never exist whole in FP32."""
        weight = self._working[self._output_name]
        width = max(128, SLICE_LOGITS[states.device.type] // len(states) // 128 * 128)
        for start in range(0, len(weight), width):
            rows = slice(start, start + width)
            yield rows, linear(states, weight[rows], None if self._bias is None else self._bias[rows].to(weight.dtype))

    def _through_output(
        self, states: torch.Tensor, slices: list[Slice], labels: torch.Tensor, normaliser: torch.Tensor
    ) -> torch.Tensor:
        """Add the output layer's gradient, and return that of `states`. It uses `slices` up."""
        weight, to_weight = self._working[self._output_name], self._masters[self._output_name].grad
        assert to_weight is not None
        pull, upstream = torch.zeros_like(states, dtype=torch.float32), torch.full_like(normaliser, -1)
        while slices:
            rows, logits = slices.pop()
            errors = PlainSoftmax().gradient(logits, normaliser, labels - rows.start, upstream)
            add_product(pull, errors, weight[rows])
            add_product(to_weight[rows], errors.T, states)
            if self._bias is not None and self._bias.grad is not None:
                self._bias.grad[rows] += errors.sum(0, dtype=torch.float32)
        return pull.to(states.dtype)


def _cross_entropy(slices: list[Slice], labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each label's loss, and the logarithm of the softmax's denominator."""
    normaliser = torch.stack([PlainSoftmax().normaliser(logits) for _, logits in slices]).logsumexp(0)
    own = torch.zeros_like(normaliser)
    for rows, logits in slices:
        columns = (labels - rows.start).clamp(0, logits.shape[1] - 1)
        own = torch.where(labels >= rows.start, logits.gather(1, columns[:, None])[:, 0], own)
    return normaliser - own, normaliser


def in_passes(pieces: Sequence[Piece], tokens: int) -> Iterator[Sequence[Piece]]:
    """Runs of pieces with at most `tokens` tokens; a longer piece goes alone."""
    start = held = 0
    for at, piece in enumerate(pieces):
        if held and held + len(piece.inputs) > tokens:
            yield pieces[start:at]
            start, held = at, 0
        held += len(piece.inputs)
    if held:
        yield pieces[start:]


def _pass_gradient_on(tensor: torch.Tensor, total: torch.Tensor) -> None:
    def add(ready: torch.Tensor) -> None:
        assert ready.grad is not None
        total.add_(ready.grad)
        ready.grad = None

    tensor.requires_grad_().register_post_accumulate_grad_hook(add)

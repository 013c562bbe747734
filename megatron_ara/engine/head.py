"""The output layer and the log-softmax in one, a slice of the vocabulary at a time, so the logits never exist whole."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

SLICE_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 27}  # stays in a CPU's cache; keeps a GPU busy


def label_log_probs(
    hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, vocabulary: int, group: dist.ProcessGroup
) -> torch.Tensor:
    """log p(label) for each row of `hidden`, in FP32.

    `weight` is this tensor rank's rows of the padded matrix; rows past `vocabulary` take no part. The gradient of
    `hidden` is this rank's term, which the caller sums over the group.
    """
    first = group.rank() * len(weight)
    return _LabelLogProbs.apply(hidden, weight, labels - first, min(len(weight), vocabulary - first), group)


def _slices(
    hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, rows: int
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Each slice of rows, with its logits, each label's column in them, and whether the label is in this slice."""
    width = max(128, SLICE_LOGITS[hidden.device.type] // max(1, len(hidden)) // 128 * 128)
    for start in range(0, rows, width):
        stop = min(rows, start + width)
        columns = (labels - start).clamp(0, stop - start - 1)[:, None]
        yield slice(start, stop), (hidden @ weight[start:stop].T).float(), columns, (labels >= start) & (labels < stop)


class _LabelLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, rows: int, group: dist.ProcessGroup
    ) -> torch.Tensor:
        chosen = torch.zeros(len(labels), device=hidden.device)
        normaliser = torch.full_like(chosen, -torch.inf)
        for _, logits, columns, inside in _slices(hidden, weight, labels, rows):
            chosen = torch.where(inside, logits.gather(1, columns)[:, 0], chosen)
            normaliser = torch.logaddexp(normaliser, logits.logsumexp(1))
        if group.size() > 1:
            everyone = [chosen.new_empty(2, len(labels)) for _ in range(group.size())]
            dist.all_gather(everyone, torch.stack([chosen, normaliser]), group=group)
            gathered = torch.stack(everyone)
            chosen, normaliser = gathered[:, 0].sum(0), gathered[:, 1].logsumexp(0)
        ctx.save_for_backward(hidden, weight, labels, normaliser)
        ctx.rows = rows
        return chosen - normaliser

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, labels, normaliser = ctx.saved_tensors
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)
        weight_gradient = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows, logits, columns, inside in _slices(hidden, weight, labels, ctx.rows):
            logits.sub_(normaliser[:, None]).exp_().mul_(-gradient[:, None])
            logit_gradient = logits.scatter_add_(1, columns, (gradient * inside)[:, None]).to(hidden.dtype)
            hidden_gradient += logit_gradient @ weight[rows]
            if weight_gradient is not None:
                torch.mm(logit_gradient.T, hidden, out=weight_gradient[rows])
        return hidden_gradient.to(hidden.dtype), weight_gradient, None, None, None

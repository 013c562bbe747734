"""Model FLOPs utilisation: the arithmetic that a step needs, as a share of what the devices could have done."""

from megatron_ara.data.packing import Row
from megatron_ara.engine.architecture import Architecture
from megatron_ara.engine.hardware import Machine


def peak_flops(machine: Machine, precision: str) -> float | None:
    """Of one device, in the precision that its matrix products use."""
    teraflops = machine.card.teraflops if machine.card else 0
    return teraflops * 1e12 * {"fp8": 2, "bf16": 1, "fp32": 0}[precision] or None


def flops_per_token(model: Architecture, rows: list[Row], trained_share: float) -> float:
    """Forward and backward. Attention is counted as it runs, causal and within each document; recomputation is not."""
    weights = model.layers * model.layer_weights + model.hidden * model.vocabulary
    lengths = [len(piece.inputs) for row in rows for piece in row.pieces]
    pairs = sum(_attended(length, min(length, model.window or length)) for length in lengths)
    scores = 12 * model.layers * model.heads * model.head_size * pairs / max(1, sum(lengths))
    return (4 + 2 * trained_share) * weights + scores


def _attended(length: int, window: int) -> float:
    return window * (window + 1) / 2 + (length - window) * window

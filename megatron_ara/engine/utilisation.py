"""Model FLOPs utilisation: the arithmetic that a step needs, as a share of what the devices could have done."""

import torch

from megatron_ara.data.packing import Row
from megatron_ara.engine.architecture import Architecture

# NVIDIA's dense BF16 TFLOP/s, by a part of the device's name; the first match counts. FP8 is twice as fast.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: str, precision: str) -> float | None:
    """Of one device, in the precision that its matrix products use."""
    teraflops = next((peak for name, peak in _PEAKS.items() if name in device), 0)
    return teraflops * 1e12 * {"fp8": 2, "bf16": 1, "fp32": 0}[precision] or None


def flops_per_token(model: Architecture, rows: list[Row], trained_share: float) -> float:
    """Forward and backward. Attention is counted as it runs, causal and within each document; recomputation is not."""
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    weights = model.hidden * (model.layers * (attention + 3 * model.ffn) + model.vocabulary)
    lengths = [len(piece.inputs) for row in rows for piece in row.pieces]
    pairs = sum(_attended(length, min(length, model.window or length)) for length in lengths)
    scores = 12 * model.layers * model.heads * model.head_size * pairs / max(1, sum(lengths))
    return (4 + 2 * trained_share) * weights + scores


def _attended(length: int, window: int) -> float:
    return window * (window + 1) / 2 + (length - window) * window

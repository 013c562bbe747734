"""A rank's peak memory, counted from the tensors that the engine keeps."""

import math

from megatron_ara.engine.costs.setup import Setup
from megatron_ara.engine.hardware import GIB
from megatron_ara.engine.head import KEPT_LOGITS, SLICE_LOGITS

NF4_BYTES = 0.5625  # a weight, with its block's scale
PROCESS_BYTES = 4 * GIB  # assumed: a rank's libraries, CUDA context and loader


def state_bytes(setup: Setup) -> float:
    """Weights, gradients and this rank's share of the optimizer. No recomputation makes it smaller."""
    numerics, lora, size = setup.numerics, setup.work.trainable.lora, setup.numerics.dtype.itemsize
    each = NF4_BYTES if lora and lora.nf4 else size
    if numerics.precision == "fp8" and not numerics.fused_layers:
        each += 2  # Transformer Engine keeps each matrix in FP8, both ways round
    in_layers = setup.work.model.layer_weights * each + (setup.work.trained_layer_weights * size if lora else 0)
    weights = setup.layers * in_layers / setup.layout.tensor + setup.matrices * setup.matrix_weights * size
    moments_and_master = 8 if size == 4 else 12
    return weights + setup.trained_weights * (4 + moments_and_master / setup.sharers)


def peak_bytes(setup: Setup) -> float:
    """The larger of the pipeline's two ends: the first holds several micro-batches, and the last has the head."""
    layout, size, whole = setup.layout, setup.numerics.dtype.itemsize, _layer_bytes(setup)
    layer_input = setup.tokens * setup.work.model.hidden * size / _norm_ranks(setup)
    kept = (setup.layers - setup.recomputed) * whole + setup.recomputed * layer_input
    going_back = _layer_backward_bytes(setup) + (whole if setup.recomputed == setup.layers else 0)
    stages, chunks = layout.pipeline, layout.interleave
    first_holds = stages + (stages - 1) / chunks if chunks > 1 else stages
    first = min(first_holds, setup.micro_batches) * kept + going_back
    last = min(stages - (stages - 1) / chunks, setup.micro_batches) * kept + max(going_back, _head_bytes(setup))
    embedding_gradient = setup.work.trains_matrices * setup.matrix_weights * (size + _added_through_a_copy(setup))
    reduced = 0 if setup.machine.gpu else 4 * setup.trained_weights  # gloo copies the gradients to sum them
    return state_bytes(setup) + max(first, last, embedding_gradient, reduced)


def host_bytes(setup: Setup) -> float:
    """Of a node of GPUs: each rank's copy of its share while it is saved, and the largest tensor while it is loaded."""
    model = setup.work.model
    saving, loading = 12 * setup.trained_weights / setup.sharers, 2 * 4 * model.vocabulary * model.hidden
    return setup.machine.node_ranks * (PROCESS_BYTES + saving + loading)


def _norm_ranks(setup: Setup) -> int:
    return setup.layout.tensor if setup.layout.sequence else 1


def _added_through_a_copy(setup: Setup) -> int:
    """Bytes a weight. A CPU converts a BF16 gradient to FP32 before adding it."""
    return 0 if setup.machine.gpu or setup.numerics.precision == "fp32" else 4


def _layer_bytes(setup: Setup) -> float:
    """What one layer keeps of one micro-batch: bytes for each unit of the four widths."""
    model, numerics, layout, size = setup.work.model, setup.numerics, setup.layout, setup.numerics.dtype.itemsize
    if numerics.fused_layers:
        hidden, query, key, ffn = 4 + 2 * _norm_ranks(setup), 5, 4, 4
    elif numerics.precision == "fp8":
        hidden, query, key, ffn = 6, 5, 4, 5
    elif numerics.transformer_engine:
        hidden, query, key, ffn = 8, 4, 4, 6
    else:  # a CPU's norm keeps two FP32 copies
        hidden, query, key, ffn = 2 * size + (2 * size if setup.machine.gpu else 16), 4 * size, 3 * size, 5 * size
    mask = 0
    if not numerics.transformer_engine and layout.context > 1:  # a rank holds whole documents' keys and values
        query, key = query - size, 2 * size * layout.context
    if not numerics.transformer_engine and (layout.context > 1 or setup.work.seq_len > (model.window or math.inf)):
        mask = setup.work.seq_len * size
    divided = model.head_size * (query * model.heads + key * model.kv_heads) + ffn * model.ffn
    return setup.tokens * (hidden * model.hidden / _norm_ranks(setup) + divided / layout.tensor + mask)


def _layer_backward_bytes(setup: Setup) -> float:
    """The MLP's gradients, and one of its matrices again: cast to FP8, or as a gradient that is yet to be added."""
    model, numerics, size = setup.work.model, setup.numerics, setup.numerics.dtype.itemsize
    weight = 1 if numerics.fused_layers else 0 if numerics.transformer_engine else size + _added_through_a_copy(setup)
    token = 7 if numerics.precision == "fp8" else 2 * size
    return model.ffn / setup.layout.tensor * (setup.tokens * token + 2 * model.hidden * weight)


def _head_bytes(setup: Setup) -> float:
    model, device, size = setup.work.model, "cuda" if setup.machine.gpu else "cpu", setup.numerics.dtype.itemsize
    logits = setup.tokens * model.vocabulary / setup.layout.tensor
    one_slice = min(logits, SLICE_LOGITS[device])
    held = min(logits, KEPT_LOGITS[device]) if setup.work.summed else one_slice
    return held * size + one_slice * (0 if setup.numerics.triton else 8) + setup.tokens * model.hidden * (4 * size + 4)

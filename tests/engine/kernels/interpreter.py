"""Triton's interpreter rounds to BF16 and FP8 wrongly. This gives it a GPU's rounding: to nearest, and saturating."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TYPES = {
    tl.float32: torch.float32,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


def _convert(data, source, target, _):
    values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(_TYPES[source]).float()
    if target.is_fp8():
        limit = torch.finfo(_TYPES[target]).max
        values = values.clamp(-limit, limit)
    bits = values.to(_TYPES[target]).view(torch.uint8).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def round_as_a_gpu():
    interpreter._convert_float = _convert

"""Running a Hugging Face folder through transformers, for scoring and generating."""

from pathlib import Path
from typing import Any

import torch

from megatron_ara.common.errors import UserError
from megatron_ara.common.weights import Weights


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def has_native_bf16(device: torch.device) -> bool:
    """Emulated BF16 is many times slower than FP32."""
    return torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()


def load_causal_model(folder: Path, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Any:
    """The model in `folder`, in BF16 on a GPU and FP32 on a CPU unless told. Missing weights are fatal."""
    return _load("AutoModelForCausalLM", folder, dtype, device)


def load_masked_model(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    """Likewise, for short texts. Going back on a CPU, plain attention is several times as fast as torch's kernel."""
    return _load("AutoModelForMaskedLM", folder, dtype, device, attn_implementation="eager")


def _load(loader: str, folder: Path, dtype: torch.dtype | None, device: torch.device | None, **options: str) -> Any:
    import transformers  # takes seconds, and ranks that only train never need its models

    Weights(folder)  # names a missing or cut file
    device = device or best_device()
    transformers.utils.logging.disable_progress_bar()
    try:
        model, loading = getattr(transformers, loader).from_pretrained(
            folder,
            dtype=dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(f"transformers cannot load {folder}: {str(error).splitlines()[0]}") from error
    if loading["missing_keys"]:
        raise UserError(f"the weights in {folder} lack the tensor {min(loading['missing_keys'])}")
    return model.to(device).eval()


def fast_linear(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """With no gradient. For FP32 on a CPU torch calls MKL, which reaches half of oneDNN's rate on AMD processors."""
    if hidden.is_cpu and hidden.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
    return torch.nn.functional.linear(hidden, weight, bias)

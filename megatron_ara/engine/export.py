"""A checkpoint's master weights as a Hugging Face folder, or for a stock GPTModel. One CPU, a tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch

from megatron_ara.common.errors import UserError
from megatron_ara.common.files import publish_folder, read_json, write_json
from megatron_ara.common.models import load_causal_model
from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.common.weights import Weights, write_weights
from megatron_ara.engine.architecture import exported_config
from megatron_ara.engine.card import model_card
from megatron_ara.engine.checkpoint import MODEL_FILES, Checkpoint, copy_description
from megatron_ara.engine.conversion import LAYERS, Fused, every_tensor, open_weights, tensor_table
from megatron_ara.engine.slots import Box
from megatron_ara.engine.tensors import TensorReader, write_tensors

Format = Literal["hf", "megatron"]
Read = Callable[[Fused, int | None], torch.Tensor]

_PROBE = "عام 2024 و٢٠٢٤، كَتَبَ الطالبُ:  hello\tworld"
_LAYER_MODULES = (
    "self_attention.linear_qkv self_attention.linear_proj self_attention.core_attention"
    " self_attention.q_layernorm self_attention.k_layernorm mlp.linear_fc1 mlp.linear_fc2"
)


def export(checkpoint: Path, out: Path, kind: Format = "hf") -> None:
    """The weights take the base's number format. Config, tokenizer and a model card go with them."""
    with publish_folder(out) as folder:
        saved = Checkpoint.open(checkpoint)
        saved.verify()
        vocabulary, read = Vocabulary(checkpoint / MODEL_FILES), _reader(saved)
        copy_description(vocabulary, folder)
        write_json(folder / "config.json", exported_config(read_json(folder / "config.json"), saved.architecture))
        if vocabulary.settings.get("model_max_length", saved.architecture.context) < saved.architecture.context:
            settings = read_json(folder / "tokenizer_config.json")
            write_json(folder / "tokenizer_config.json", settings | {"model_max_length": saved.architecture.context})
        (folder / "README.md").write_text(model_card(saved, kind), encoding="utf-8")
        if kind == "megatron":
            _write_megatron(saved, read, folder)
        else:
            tensors = every_tensor(saved.architecture)
            write_weights(folder, (part for fused, at in tensors for part in fused.separate(read(fused, at), at)))
            _check_in_transformers(folder, vocabulary, getattr(torch, saved.dtype))


def _reader(saved: Checkpoint) -> Read:
    """Tensors that were never trained are not in the checkpoint, and come from its base."""
    trained, dtype = TensorReader(saved.folder), getattr(torch, saved.dtype)
    base = None
    if not tensor_table(saved.architecture).keys() <= trained.shapes.keys():
        folder = (saved.folder / saved.base_model).resolve()
        if not folder.is_dir() or Weights(folder).hash() != saved.base_hash:
            raise UserError(f"{saved.folder} holds only the weights it trained; the rest, {folder}, is gone or changed")
        base = open_weights(folder, saved.architecture)

    def read(fused: Fused, layer: int | None) -> torch.Tensor:
        if base and fused.key not in trained.shapes:
            return fused.join(base, layer).to(dtype)
        return trained.whole(fused.key, layer, dtype)

    return read


def _write_megatron(saved: Checkpoint, read: Read, folder: Path) -> None:
    model, table = saved.architecture, tensor_table(saved.architecture)
    boxes = []
    for fused, layer in every_tensor(model):
        stack = () if layer is None else (layer,)
        outline = torch.empty((1,) * len(stack) + fused.shape, dtype=getattr(torch, saved.dtype), device="meta")
        boxes.append(
            Box(fused.key, (model.layers,) * len(stack) + fused.shape, stack + (0,) * len(fused.shape), outline)
        )

    def content(box: Box) -> torch.Tensor:
        return read(table[box.key], box.corner[0] if table[box.key].per_layer else None).reshape(box.data.shape)

    # The stock model asks each of these modules for its FP8 state, and accepts none.
    states = [
        f"{LAYERS}{module}._extra_state/shard_{layer}_{model.layers}"
        for module in _LAYER_MODULES.split()
        for layer in range(model.layers)
    ]
    write_tensors(folder, boxes, None, content, [*states, "decoder.final_layernorm._extra_state/shard_0_1"])


def _check_in_transformers(folder: Path, vocabulary: Vocabulary, dtype: torch.dtype) -> None:
    from transformers import AutoTokenizer

    load_causal_model(folder, dtype, torch.device("cpu"))  # maps the files; a missing or misshapen tensor is an error
    if AutoTokenizer.from_pretrained(folder)(_PROBE).input_ids != vocabulary.tokenizer.encode(_PROBE).ids:
        raise UserError(f"transformers reads the tokenizer of {vocabulary.folder} differently from its tokenizer.json")

"""ModernBERT's layers as functions of its tensors, over texts that lie end to end with no padding."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import gelu, layer_norm, linear
from torch.utils.checkpoint import checkpoint

from megatron_ara.encoder.masked.attention import Attend, packed_attention

Tensors = Mapping[str, torch.Tensor]


class PackedNetwork:
    """The layers' matrices set the precision. The residual stream, with its few huge channels, stays in FP32."""

    def __init__(self, config: Any, tensors: Tensors, recompute: int = 0) -> None:
        self._config, self._tensors, self._recompute = config, tensors, recompute
        self._layers = [_under(f"model.layers.{number}.", tensors) for number in range(config.num_hidden_layers)]
        matrix = tensors["head.dense.weight"]
        self._device, self._dtype = matrix.device, matrix.dtype
        # Attention stays outside of what is compiled, so that all layers share two graphs.
        fused: Callable[..., Any] = torch.compile if matrix.is_cuda else lambda plain: plain
        self._project, self._mix = fused(_project), fused(_mix)

    def states(
        self, rows: torch.Tensor, offsets: Sequence[int], positions: torch.Tensor, places: torch.Tensor
    ) -> torch.Tensor:
        """What the output layer reads at `places`, from the tokens' embedding `rows`."""
        config, tensors, epsilon = self._config, self._tensors, self._config.norm_eps
        kinds = {kind: self._attention(kind, offsets, positions) for kind in set(config.layer_types)}
        hidden = _norm(rows, tensors, "model.embeddings.norm", epsilon)
        for number, (layer, kind) in enumerate(zip(self._layers, config.layer_types, strict=True)):
            run = partial(self._layer, layer, *kinds[kind], places if layer is self._layers[-1] else None)
            hidden = checkpoint(run, hidden, use_reentrant=False) if number < self._recompute else run(hidden)
        hidden = _linear(_norm(hidden, tensors, "model.final_norm", epsilon), tensors, "head.dense")
        return _norm(gelu(hidden).float(), tensors, "head.norm", epsilon).to(self._dtype)

    def _attention(self, kind: str, offsets: Sequence[int], positions: torch.Tensor) -> tuple[Attend, torch.Tensor]:
        """With it, RoPE's cosines and signed sines, as [2, tokens, 1, head size]."""
        config = self._config
        size = config.hidden_size // config.num_attention_heads
        exponents = torch.arange(0, size, 2, device=self._device) / size
        angles = positions[:, None, None] / config.rope_parameters[kind]["rope_theta"] ** exponents
        turns = torch.stack([angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)])
        reach = config.sliding_window if kind == "sliding_attention" else None
        return packed_attention(offsets, reach, self._device, self._dtype), turns.to(self._dtype)

    def _layer(
        self, layer: Tensors, attend: Attend, turns: torch.Tensor, places: torch.Tensor | None, hidden: torch.Tensor
    ) -> torch.Tensor:
        project = _project if layer is self._layers[0] else self._project  # it has no norm, so it would be a third
        attended = attend(*project(hidden, layer, turns, self._config.norm_eps)).flatten(1)
        if places is not None:  # after the last attention, the other places have no part in the loss
            hidden, attended = hidden.index_select(0, places), attended.index_select(0, places)
        return self._mix(hidden, attended, layer, self._config.norm_eps)


def _project(hidden: torch.Tensor, layer: Tensors, turns: torch.Tensor, epsilon: float) -> tuple[torch.Tensor, ...]:
    if "attn_norm.weight" in layer:
        hidden = _norm(hidden, layer, "attn_norm", epsilon)
    queries, keys, values = _linear(hidden, layer, "attn.Wqkv").unflatten(1, (3, -1, turns.shape[-1])).unbind(1)
    return _rotated(queries, turns), _rotated(keys, turns), values


def _rotated(heads: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(heads * turns[0], heads.roll(heads.shape[-1] // 2, -1), turns[1])


def _mix(hidden: torch.Tensor, attended: torch.Tensor, layer: Tensors, epsilon: float) -> torch.Tensor:
    hidden = hidden + _linear(attended, layer, "attn.Wo")
    inner, gate = _linear(_norm(hidden, layer, "mlp_norm", epsilon), layer, "mlp.Wi").chunk(2, 1)
    return hidden + _linear(gelu(inner) * gate, layer, "mlp.Wo")


def _linear(hidden: torch.Tensor, tensors: Tensors, name: str) -> torch.Tensor:
    weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
    return linear(hidden.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))


def _norm(hidden: torch.Tensor, tensors: Tensors, name: str, epsilon: float) -> torch.Tensor:
    return layer_norm(hidden, hidden.shape[-1:], tensors[f"{name}.weight"], tensors.get(f"{name}.bias"), epsilon)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

"""What the Triton kernels' coarse FP8 scales cost in accuracy, and how often their guess is right, on a real model.

    python benchmarks/fp8_scales.py HuggingFaceTB/SmolLM2-135M CORPUS [CORPUS ...]

The layers' factors are rounded to FP8 in PyTorch and multiplied in FP32, so it needs no GPU. Each sequence is one
document's start, from the corpora in turn.
"""

import argparse
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from megatron_ara.cli.output import print_table
from megatron_ara.common.hub import model_folder
from megatron_ara.common.models import fast_linear, load_causal_model
from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.corpus.reader import Corpus

FORMATS = {"input": (torch.float8_e4m3fn, 4), "weight": (torch.float8_e4m3fn, 4), "gradient": (torch.float8_e5m2, 64)}


@dataclass
class Rounding:
    scales: str  # none, exact or coarse
    last: dict[tuple[str, str], float] = field(default_factory=dict)
    guesses: Counter[tuple[str, bool]] = field(default_factory=Counter)

    def __call__(self, tensor: torch.Tensor, layer: str, role: str) -> torch.Tensor:
        if self.scales == "none":
            return tensor
        kind, base = FORMATS[role]
        unit = float(tensor.abs().max()) / torch.finfo(kind).max
        if self.scales == "coarse":
            unit = base ** (math.floor(math.log(unit, base)) + 1)
        if (layer, role) in self.last:
            self.guesses[role, self.last[layer, role] == unit] += 1
        self.last[layer, role] = unit
        return (tensor / unit).to(kind).float() * unit

    def right(self, role: str) -> float | None:
        right, wrong = self.guesses[role, True], self.guesses[role, False]
        return right / (right + wrong) if self.scales == "coarse" else None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, rounded: Any) -> torch.Tensor:
        ctx.factors, ctx.rounded = (rounded(hidden[0], role="input"), rounded(weight, role="weight")), rounded
        return fast_linear(*ctx.factors)[None]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden, weight), upstream = ctx.factors, ctx.rounded(upstream[0], role="gradient")
        del ctx.factors
        return (upstream @ weight)[None], upstream.T @ hidden, None


def loss_and_gradient(network: Any, sequences: list[list[int]], rounding: Rounding) -> tuple[float, list[torch.Tensor]]:
    linears = {name: one for name, one in network.model.named_modules() if isinstance(one, torch.nn.Linear)}
    for name, linear in linears.items():
        linear.forward = partial(
            lambda *given: Product.apply(given[2], *given[:2]), linear.weight, partial(rounding, layer=name)
        )
    network.zero_grad()
    losses = []
    for ids in torch.tensor(sequences, device=network.device)[:, None]:
        losses.append(network(ids, labels=ids, use_cache=False).loss)
        (losses[-1] * (ids.numel() - 1)).backward()  # the engine's loss is a sum
    return torch.stack(losses).mean().item(), [linear.weight.grad for linear in linears.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=256)
    given = parser.parse_args()

    folder = model_folder(given.model)
    network, tokenizer = load_causal_model(folder, torch.float32), Vocabulary(folder).tokenizer
    texts = chain.from_iterable(zip(*(Corpus((path,)).texts() for path in given.corpora), strict=False))
    starts = (tokenizer.encode(text[: 10 * given.seq_len]).ids[: given.seq_len] for text in texts)
    sequences = list(islice((ids for ids in starts if len(ids) == given.seq_len), given.sequences))
    exact_loss, exact = loss_and_gradient(network, sequences, Rounding("none"))
    table: list[tuple[object, ...]] = [("FP32", exact_loss)]
    for rounding in (Rounding("exact"), Rounding("coarse")):
        loss, found = loss_and_gradient(network, sequences, rounding)
        error = torch.stack([(one - other).norm() / other.norm() for one, other in zip(found, exact, strict=True)])
        table.append(
            (f"FP8, {rounding.scales}", loss, error.median().item(), *map(rounding.right, ("input", "gradient")))
        )
    print_table(("scales", "loss", "median error of\na gradient", "right guesses,\ninputs", "gradients"), table)


if __name__ == "__main__":
    main()

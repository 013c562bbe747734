"""An encoder and its optimizer, as the engine's loop drives them. Ranks are data parallel."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_ara.data.packing import Row
from megatron_ara.encoder.masked.family import EncoderWeights, read_config
from megatron_ara.encoder.masked.model import PASS_TOKENS, PackedModel, in_passes
from megatron_ara.encoder.masked.optimizer import ReplicatedAdam
from megatron_ara.engine.checkpoint import Checkpoint
from megatron_ara.engine.job import Job, Phase
from megatron_ara.engine.learner import restore
from megatron_ara.engine.tally import Tally
from megatron_ara.engine.tensors import TensorReader
from megatron_ara.engine.world import World


@dataclass
class MaskedTrainer:
    job: Job
    phase: Phase
    world: World
    config: Any
    model: PackedModel
    optimizer: ReplicatedAdam

    @property
    def share(self) -> slice:
        return slice(self.world.rank, None, self.world.size)

    def gradients(self, rows: list[Row]) -> Tally:
        """Leave the gradient of the whole batch's mean loss with the optimizer."""
        self.optimizer.zero_gradients()
        sums = self._run(rows, learn=True)
        self.optimizer.average_gradients(sum(count for _, count in sums.values()))
        return Tally(("loss",), sums)

    def evaluate(self, rows: list[Row]) -> Tally:
        sums = {
            source: [loss, count * math.exp(min(loss / max(1, count), 100)), count]
            for source, (loss, count) in self._run(rows, learn=False).items()
        }
        return Tally(("loss", "perplexity"), sums)

    def _run(self, rows: list[Row], learn: bool) -> dict[str, list[float]]:
        """By source, over all ranks: the summed loss and the number of labels. The one wait for a GPU is here."""
        sources, device = list(self.job.objective.sources), self.world.device
        pieces = [piece for row in rows for piece in row.pieces]
        losses = [torch.zeros(0, device=device)]
        for some in in_passes(pieces, self.phase.micro_batch_tokens or PASS_TOKENS[device.type]):
            losses.append(self.model.losses(some, learn))
            self.world.pulse.beat()
        owners = np.repeat(np.array([sources.index(row.source) for row in rows], int), [row.targets for row in rows])
        found = [np.bincount(owners, weights, len(sources)) for weights in (torch.cat(losses).cpu().numpy(), None)]
        sums = torch.tensor(np.stack(found, 1), dtype=torch.float64, device=device)
        dist.all_reduce(sums)
        return dict(zip(sources, sums.tolist(), strict=True))

    def flops_per_token(self, rows: list[Row]) -> float:
        """Forward and backward. Attention is counted as it runs, and the output layer on the labels alone."""
        model = self.phase.architecture
        lengths = np.array([len(piece.inputs) for row in rows for piece in row.pieces] or [1])
        local = self.config.layer_types.count("sliding_attention")
        seen = (model.layers - local) * lengths + local * np.minimum(lengths, model.window or lengths)
        output = (model.hidden + model.vocabulary) * sum(row.targets for row in rows) / lengths.sum()
        weights = model.hidden * (model.layers * (4 * model.hidden + 3 * model.ffn) + output)
        products = 6 if self.phase.trainable.layers == "all" else 4
        return products * weights + 12 * model.hidden * (seen @ lengths) / lengths.sum()


@contextmanager
def build_masked_trainer(job: Job, phase: Phase, world: World, saved: Checkpoint | None) -> Iterator[MaskedTrainer]:
    """The job's model, or the one in `saved`."""
    config, optimizer = read_config(job.model), world.together(partial(_loaded, job, phase, world, saved))
    model = PackedModel(config, optimizer.masters, phase.numerics.dtype, phase.layout.recompute or 0)
    optimizer.after_update = model.refresh
    trainer = MaskedTrainer(job, phase, world, config, model, optimizer)
    yield trainer
    vars(trainer).clear()  # the caller's name for it outlives this block, and the next stage needs the memory
    del model, optimizer
    gc.collect()


def _loaded(job: Job, phase: Phase, world: World, saved: Checkpoint | None) -> ReplicatedAdam:
    base = EncoderWeights(job.model, phase.architecture.vocabulary)
    optimizer = ReplicatedAdam(base.shapes, job.settings.optimizer, phase.trainable, world)
    if saved is None:
        for name, tensor in base:
            optimizer.masters[name].copy_(tensor)
    else:
        restore(optimizer, phase, saved, TensorReader(saved.folder))
    return optimizer

"""The engine on given rows, and transformers on the same."""

from dataclasses import dataclass, field

import numpy as np
import torch

from megatron_ara.common.models import load_causal_model
from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.config.training import Parallel, Training
from megatron_ara.data.packing import IGNORED, Piece, Row
from megatron_ara.engine.architecture import read_architecture
from megatron_ara.engine.job import Job, Phase
from megatron_ara.engine.layout import choose_numerics
from megatron_ara.engine.schedule import Schedule
from megatron_ara.engine.tensors import TensorReader
from megatron_ara.engine.trainer import build_trainer
from megatron_ara.engine.world import join_world
from megatron_ara.objectives.next_token import NextToken
from megatron_ara.pipeline.folder import find_checkpoint


@dataclass
class Recording:
    """Next-token loss that keeps the log-probabilities it is shown."""

    sources: tuple = ("text",)
    measures: tuple = ("loss",)
    seen: list = field(default_factory=list)

    def score(self, row, log_probs):
        self.seen.append(log_probs.detach().cpu())
        return -log_probs.sum()[None], sum(int((piece.labels != IGNORED).sum()) for piece in row.pieces)


def document(ids, positions=None):
    ids = np.asarray(ids)
    return Piece(ids, np.append(ids[1:], IGNORED), positions)


def random_row(lengths, seed=0, vocabulary=250):
    draw = np.random.default_rng(seed)
    return Row("text", [document(draw.integers(vocabulary, size=length)) for length in lengths])


def with_trainer(folder, use, precision="fp32", **layout):
    with join_world() as world:
        model, parallel = read_architecture(folder, Vocabulary(folder).size), Parallel(**layout)
        phase = Phase(
            "test", 1, Schedule(), model, parallel, choose_numerics(precision, model, parallel, world.device), {}
        )
        job = Job(folder, "", "", folder, [phase], Recording(), Training())
        with build_trainer(job, phase, world, None) as trainer:
            return use(trainer)


def engine_log_probs(folder, rows, **options):
    def use(trainer):
        trainer.evaluate(rows)
        return trainer.job.objective.seen

    return with_trainer(folder, use, **options)


def reference_log_probs(network, row, vocabulary):
    """Each document alone."""
    values = []
    for piece in row.pieces:
        inputs, labels = torch.from_numpy(piece.inputs)[None], torch.from_numpy(piece.labels)
        positions = None if piece.positions is None else torch.from_numpy(piece.positions)[None]
        logits = network(inputs, position_ids=positions, attention_mask=torch.ones_like(inputs)).logits[
            0, :, :vocabulary
        ]
        values.append(-torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none"))
    return torch.cat(values)


def recorded_batches(monkeypatch):
    """The rows that the tiny recipe's steps will be given, by stage and by step counted from 1."""
    batches, draw = {}, NextToken.draw

    def recording(self, stage, position, share):
        drawn = draw(self, stage, position, share)
        batches[stage, sum(drawn.position["taken"].values()) // 8] = drawn.rows
        return drawn

    monkeypatch.setattr(NextToken, "draw", recording)
    return batches


def reference(folder):
    return load_causal_model(folder, torch.float32, torch.device("cpu"))


def saved_tensors(run):
    """The weights and Adam's moments in a run's newest checkpoint."""
    reader = TensorReader(find_checkpoint(run))
    return {key: reader.whole(key, None, torch.float32) for key in reader.shapes}

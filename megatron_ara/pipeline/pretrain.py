"""From the recipe's `pretrain` section to a job for the engine."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from megatron_ara.common.errors import UserError
from megatron_ara.config.recipe import Recipe
from megatron_ara.config.training import Pretrain, Stage
from megatron_ara.data.mixture import stage_weights
from megatron_ara.data.sources import SourceStreams
from megatron_ara.engine.architecture import Architecture
from megatron_ara.engine.job import Phase, Trainable
from megatron_ara.engine.layout import check_batch, check_layout, choose_numerics
from megatron_ara.engine.schedule import Stretch, schedules
from megatron_ara.engine.world import World
from megatron_ara.objectives.next_token import Mixture, NextToken

DEFAULT_SEQ_LEN = 2048
DEFAULT_STEPS = 1000  # at least, in a stage that names no batch
DEFAULT_SEQUENCES = 8  # at least, in such a batch
MOST_DEFAULT_BATCH_TOKENS = 1 << 22


def check_pretraining(recipe: Recipe, settings: Pretrain, model: Architecture, world: World | None) -> None:
    """Everything that can be refused before the corpus is read. With no `world`, other machines will train."""
    for stage in settings.stages:
        stage_weights(stage, recipe.sources, dict.fromkeys(recipe.sources, 1))
        layout = recipe.parallel.under(stage.parallel)
        with _naming(stage):
            if stage.pose and stage.pose < _seq_len(stage, model):
                raise UserError(
                    f"pose is the context to reach, so it cannot be below seq_len, {_seq_len(stage, model)}"
                )
            ranks = world.size if world else layout.model_ranks
            check_layout(layout, model, ranks)
            if batch_tokens := stage.batch_tokens or settings.batch_tokens:
                check_batch(batch_tokens, _seq_len(stage, model), layout, ranks)
            if world:
                choose_numerics(recipe.precision, model, layout, world.device, settings.lora)


def plan_pretraining(
    recipe: Recipe, model: Architecture, streams: Mapping[str, SourceStreams], old_rows: int, world: World
) -> tuple[list[Phase], NextToken]:
    settings = recipe.pretrain
    assert settings
    sizes = {name: source.train.tokens for name, source in streams.items()}
    mixtures, stretches = zip(*(_size(recipe, settings, stage, model, sizes) for stage in settings.stages), strict=True)
    rates = schedules(
        stretches,
        settings.optimizer.warmup_steps,
        warm=bool(settings.branch_from) and settings.optimizer.warmup_steps is None,
    )
    phases, new_ids = [], range(old_rows, model.vocabulary)
    for stage, mixture, stretch, schedule in zip(settings.stages, mixtures, stretches, rates, strict=True):
        layout = recipe.parallel.under(stage.parallel)
        with _naming(stage):
            check_batch(mixture.sequences * mixture.seq_len, mixture.seq_len, layout, world.size)
        model = replace(
            model.with_rope_theta(stage.rope_theta), context=max(model.context, stage.pose or mixture.seq_len)
        )
        data = {
            "seed": recipe.seed,
            "seq_len": mixture.seq_len,
            "batch_tokens": mixture.sequences * mixture.seq_len,
            "pose": stage.pose,
            "weights": mixture.weights,
            "shards": {name: streams[name].train.fingerprint for name in mixture.weights},
            "branch_from": settings.branch_from and settings.branch_from.name,
        }
        numerics = choose_numerics(recipe.precision, model, layout, world.device, settings.lora)
        trainable = Trainable.only_rows(new_ids) if stretch.new_rows else Trainable.of(settings.lora, new_ids)
        phases.append(Phase(str(stage.name), stretch.steps, schedule, model, layout, numerics, data, trainable))
    largest_batch = max(mixture.sequences * mixture.seq_len for mixture in mixtures)
    return phases, NextToken(streams, mixtures, settings.validation.tokens or largest_batch // len(streams))


def remarks(phases: list[Phase], streams: Mapping[str, SourceStreams]) -> Iterator[str]:
    """What the user should know before training starts."""
    planned: dict[str, float] = dict.fromkeys(streams, 0.0)
    for phase in phases:
        for name, weight in phase.data["weights"].items():
            planned[name] += weight * phase.steps * phase.data["batch_tokens"]
    for name, source in streams.items():
        if (epochs := planned[name] / source.train.tokens) > 1:
            yield f"{name} will be repeated: its {source.train.tokens:,} tokens are read {epochs:,.2f} times"
        if not planned[name]:
            yield f"{name} is in no stage's mixture"
        if not source.held_out:
            yield f"{name} has no held-out document, so no held-out loss; raise `held_out` to get one"


def _seq_len(stage: Stage, model: Architecture) -> int:
    return stage.seq_len or min(DEFAULT_SEQ_LEN, model.context)


def _size(
    recipe: Recipe, settings: Pretrain, stage: Stage, model: Architecture, sizes: Mapping[str, int]
) -> tuple[Mixture, Stretch]:
    """The default batch follows the stage's budget and never the ranks, so a resumed run reads the same batches."""
    weights, seq_len = stage_weights(stage, recipe.sources, sizes), _seq_len(stage, model)
    tokens = stage.tokens or sum(sizes[name] for name in weights)
    fitting = min(tokens // DEFAULT_STEPS, MOST_DEFAULT_BATCH_TOKENS) // seq_len
    default = seq_len << (max(fitting, DEFAULT_SEQUENCES).bit_length() - 1)
    batch_tokens = stage.batch_tokens or settings.batch_tokens or default
    stretch = Stretch(math.ceil(tokens / batch_tokens), stage.decay, stage.train == "new_rows")
    return Mixture(weights, seq_len, batch_tokens // seq_len, stage.pose), stretch


@contextmanager
def _naming(stage: Stage) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"stage '{stage.name}': {error}") from error

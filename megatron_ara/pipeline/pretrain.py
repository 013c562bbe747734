"""From the recipe's `pretrain` section to a job for the engine."""

from collections.abc import Mapping
from dataclasses import replace

from megatron_ara.common.errors import UserError
from megatron_ara.config.recipe import Recipe
from megatron_ara.config.training import Pretrain
from megatron_ara.data.mixture import stage_weights
from megatron_ara.data.sources import SourceStreams
from megatron_ara.engine.architecture import Architecture
from megatron_ara.engine.job import Phase, Trainable
from megatron_ara.engine.layout import check_batch, check_layout, choose_numerics
from megatron_ara.engine.schedule import schedules
from megatron_ara.engine.world import World
from megatron_ara.objectives.next_token import NextToken
from megatron_ara.pipeline.stages import naming, remarks, size_stage, stage_seq_len


def check_pretraining(recipe: Recipe, settings: Pretrain, model: Architecture, world: World | None) -> None:
    """Everything that can be refused before the corpus is read. With no `world`, other machines will train."""
    for stage in settings.stages:
        stage_weights(stage, recipe.sources, dict.fromkeys(recipe.sources, 1))
        layout = recipe.parallel.under(stage.parallel)
        with naming(stage):
            if stage.pose and stage.pose < stage_seq_len(stage, model.context):
                raise UserError(
                    f"pose is the context to reach, so it cannot be below seq_len, {stage_seq_len(stage, model.context)}"
                )
            ranks = world.size if world else layout.model_ranks
            check_layout(layout, model, ranks)
            if batch_tokens := stage.batch_tokens or settings.batch_tokens:
                check_batch(batch_tokens, stage_seq_len(stage, model.context), layout, ranks)
            if world:
                choose_numerics(recipe.precision, model, layout, world.machine, settings)


def plan_pretraining(
    recipe: Recipe, model: Architecture, streams: Mapping[str, SourceStreams], old_rows: int, world: World
) -> tuple[list[Phase], NextToken]:
    settings = recipe.pretrain
    assert settings
    sizes = {name: source.train.tokens for name, source in streams.items()}
    sized = [size_stage(recipe, stage, model.context, sizes) for stage in settings.stages]
    mixtures, stretches = zip(*sized, strict=True)
    rates = schedules(
        stretches,
        settings.optimizer.warmup_steps,
        warm=bool(settings.branch_from) and settings.optimizer.warmup_steps is None,
    )
    phases, new_ids = [], range(old_rows, model.vocabulary)
    for stage, mixture, stretch, schedule in zip(settings.stages, mixtures, stretches, rates, strict=True):
        layout = recipe.parallel.under(stage.parallel)
        with naming(stage):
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
        numerics = choose_numerics(recipe.precision, model, layout, world.machine, settings)
        trainable = Trainable.only_rows(new_ids) if stretch.new_rows else Trainable.of(settings.lora, new_ids)
        phases.append(Phase(str(stage.name), stretch.steps, schedule, model, layout, numerics, data, trainable))
    for remark in remarks(sized, streams):
        world.note(remark)
    largest_batch = max(mixture.sequences * mixture.seq_len for mixture in mixtures)
    return phases, NextToken(streams, mixtures, settings.validation.tokens or largest_batch // len(streams))

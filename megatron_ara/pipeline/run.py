"""`run`: every step that a recipe names, in order, skipping those that are done."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from megatron_ara.common.errors import UserError, import_extra, suggest
from megatron_ara.common.files import digest, exclusive, publish_folder, read_json, write_json
from megatron_ara.common.hub import model_folder
from megatron_ara.common.vocabulary import Vocabulary
from megatron_ara.config.recipe import Recipe
from megatron_ara.data.sources import SourceStreams, open_source
from megatron_ara.engine.architecture import Architecture, read_architecture
from megatron_ara.engine.checkpoint import MANIFEST, Checkpoint
from megatron_ara.engine.conversion import open_weights
from megatron_ara.engine.export import export
from megatron_ara.engine.job import Job
from megatron_ara.engine.world import World, join_world
from megatron_ara.pipeline.comparison import compare, held_out_texts
from megatron_ara.pipeline.folder import RunFolder
from megatron_ara.pipeline.ledger import Ledger
from megatron_ara.pipeline.prepare import Preparation
from megatron_ara.pipeline.pretrain import check_pretraining, plan_pretraining, remarks
from megatron_ara.report.page import write_report

# What `--only` takes of the steps before training, and the part of a Preparation that each one is.
PREPARING = {
    "clean": "texts",
    "extend-tokenizer": "vocabulary",
    "preprocess": "shards",
    "init-embeddings": "model",
}
STEPS = (*PREPARING, "prepare", "pretrain", "export", "eval", "report")


@dataclass(frozen=True)
class Outcome:
    finished: bool  # False after a requested stop
    model: Path | None = None
    comparison: dict[str, Any] | None = None


@dataclass(frozen=True)
class Prepared:
    """What rank 0 tells the others."""

    base: Path
    old_rows: int
    model: Path
    model_hash: str
    architecture: Architecture | None
    shards: dict[str, Path]
    held_out: float


def run(recipe: Recipe, only: str | None = None) -> Outcome:
    """Under torchrun every rank calls this. All of them train; rank 0 does the rest while the others wait."""
    if only and only not in STEPS:
        raise UserError(f"--only {only}: no such step; {suggest(only, STEPS)}")
    with join_world(recipe.hang_minutes) as world, ExitStack() as held:
        deadline = world.started + 60 * recipe.time_limit_minutes if recipe.time_limit_minutes else None
        world.require_same("recipe", recipe.model_dump(mode="json"))
        busy = f"another job is writing {recipe.out}: wait for it, stop it, or choose another `out`"
        world.once(lambda: held.enter_context(exclusive(recipe.out / ".lock", busy)))
        outcome = _Run(recipe, RunFolder(recipe.out), world, deadline).steps(only)
        if only in (None, "report"):
            world.once(partial(write_report, recipe.out))
        return outcome if world.rank == 0 else Outcome(outcome.finished)


@dataclass
class _Run:
    recipe: Recipe
    folder: RunFolder
    world: World
    deadline: float | None

    def steps(self, only: str | None) -> Outcome:
        once, trains = self.world.once, self.recipe.pretrain and only in (None, "pretrain")
        if only == "report":
            return Outcome(True)
        once(partial(self._check, bool(trains)))
        if only in PREPARING:
            once(partial(self._prepare_only, only))
            return Outcome(True)
        prepared = once(self._prepare)
        if only == "prepare":
            return Outcome(True)
        prepared = self.world.together(partial(self._on_this_node, prepared))
        streams = self.world.together(partial(self._open_sources, prepared))
        if trains and not self._pretrain(prepared, streams):
            return Outcome(False)
        if only == "pretrain" or not (self.recipe.pretrain or self.recipe.tokenizer):
            return Outcome(True)
        model = once(partial(self._export, prepared))
        if only == "export":
            return Outcome(True, model)
        return Outcome(True, model, once(partial(self._compare, prepared, streams, model)))

    @cached_property
    def preparation(self) -> Preparation:
        return Preparation(self.recipe, Ledger(self.recipe.out))

    def _check(self, trains: bool) -> None:
        """Refuse what can be refused before any long work."""
        recipe, base = self.recipe, self.preparation.base
        vocabulary, begun = Vocabulary.load(base), self.folder.checkpoints()
        if recipe.pretrain:
            architecture = read_architecture(base, vocabulary.size)
            if not recipe.random_weights:
                open_weights(base, architecture)
            if recipe.pretrain.branch_from and not begun:
                Checkpoint.open(recipe.pretrain.branch_from)
            check_pretraining(recipe, recipe.pretrain, architecture, self.world if trains else None)
        if trains and recipe.logging.wandb:
            import_extra("wandb", "wandb")
        if not begun:  # or else it is saved once it is known to continue the run
            self.folder.save_recipe(recipe)

    def _prepare_only(self, step: str) -> None:
        getattr(self.preparation, PREPARING[step])

    def _prepare(self) -> Prepared:
        made = self.preparation
        shards, old_rows = made.shards, Vocabulary.load(made.base).size
        architecture = made.architecture if self.recipe.pretrain else None
        return Prepared(
            made.base, old_rows, made.model, made.model_hash(made.model), architecture, shards, made.held_out
        )

    def _on_this_node(self, prepared: Prepared) -> Prepared:
        """A base from the hub may be in a cache that only rank 0's node has."""
        if prepared.model == prepared.base and not prepared.base.is_dir():
            return replace(prepared, model=model_folder(self.recipe.base_model))
        return prepared

    def _open_sources(self, prepared: Prepared) -> dict[str, SourceStreams]:
        vocabulary, seed = Vocabulary.load(prepared.model), self.recipe.seed
        return {
            name: open_source(name, at, vocabulary, seed, prepared.held_out) for name, at in prepared.shards.items()
        }

    def _pretrain(self, prepared: Prepared, streams: dict[str, SourceStreams]) -> bool:
        recipe, world = self.recipe, self.world
        assert recipe.pretrain and prepared.architecture
        world.require_same("tokenizer", {"hash": Vocabulary(prepared.model).sha256})
        world.require_same("set of shards", {name: source.train.fingerprint for name, source in streams.items()})
        phases, objective = plan_pretraining(recipe, prepared.architecture, streams, prepared.old_rows, world)
        for remark in remarks(phases, streams):
            world.note(remark)
        job = Job(
            model=prepared.model,
            model_hash=prepared.model_hash,
            base_name=prepared.base.name if Path(recipe.base_model).is_absolute() else recipe.base_model,
            out=recipe.out / "pretrain",
            phases=phases,
            objective=objective,
            settings=recipe.pretrain,
            logging=recipe.logging,
            branch_from=recipe.pretrain.branch_from,
        )
        return self._train(job)

    def _train(self, job: Job) -> bool:
        from megatron_ara.engine.loop import train  # Megatron takes seconds to import

        def accept() -> None:
            for section, checkpoint in self.folder.checkpoints():
                if section == job.out.name:
                    checkpoint.require_continued_by(job)
            self.folder.save_recipe(self.recipe)

        self.world.once(accept)
        return train(job, self.world, self.deadline)

    def _export(self, prepared: Prepared) -> Path:
        ledger = self.preparation.ledger
        if not self.recipe.pretrain:
            return ledger.make("hf", {"model": prepared.model_hash}, partial(_copy_model, prepared.model))
        ends = self.folder.stage_ends()
        if not ends or ends[-1].name != self.recipe.pretrain.stages[-1].name:
            raise UserError(
                f"training has not ended; `megatron-ara export {self.recipe.out}` takes its latest checkpoint"
            )
        last = ends[-1].checkpoint
        return ledger.make("hf", {"checkpoint": ledger.file_hash(last / MANIFEST)}, partial(export, last))

    def _compare(self, prepared: Prepared, streams: dict[str, SourceStreams], model: Path) -> dict[str, Any]:
        ledger, texts = self.preparation.ledger, held_out_texts(self.recipe, streams, Vocabulary(model))
        models = ({} if self.recipe.random_weights else {"before": prepared.base}) | {"after": model}
        inputs = {"model": ledger.inputs("hf"), "texts": digest(texts)}
        return read_json(ledger.make("comparison.json", inputs, lambda out: write_json(out, compare(models, texts))))


def _copy_model(model: Path, out: Path) -> None:
    with publish_folder(out) as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True)

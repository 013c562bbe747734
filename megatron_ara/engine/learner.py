"""What the loop and the checkpoints need of a model in training. A decoder's is Megatron's; an encoder has its own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from megatron_ara.data.packing import Row
from megatron_ara.engine.checkpoint import Checkpoint
from megatron_ara.engine.job import Job, Phase
from megatron_ara.engine.slots import Box
from megatron_ara.engine.tally import Tally
from megatron_ara.engine.tensors import TensorReader
from megatron_ara.engine.world import World

MOMENTS = ("exp_avg", "exp_avg_sq")
MOMENT_PREFIX = "optimizer.state."


class Updater(Protocol):
    updates: int

    def set_updates(self, updates: int) -> None: ...

    def boxes(self, copies: bool, moments: bool = True) -> Iterator[Box]:
        """This rank's master weights and their moments; with `copies`, also those that another rank saves."""

    def gradient_norm(self) -> float: ...

    def update(self, rate_fraction: float, gradient_norm: float) -> None: ...


class Learner(Protocol):
    @property
    def phase(self) -> Phase: ...

    @property
    def share(self) -> slice:
        """This data-parallel rank's rows of any batch."""

    @property
    def optimizer(self) -> Updater: ...

    def gradients(self, rows: list[Row]) -> Tally:
        """Leave the gradient of the whole batch's mean loss with the optimizer."""

    def evaluate(self, rows: list[Row]) -> Tally: ...

    def flops_per_token(self, rows: list[Row]) -> float: ...


Build = Callable[[Job, Phase, World, Checkpoint | None], AbstractContextManager[Learner]]
"""The job's model, under whatever the checkpoint holds of it."""


def restore(optimizer: Updater, phase: Phase, checkpoint: Checkpoint, saved: TensorReader) -> None:
    """Adam has one step count, so its moments start again when more of the model joins in."""
    same_weights = checkpoint.stages[-1]["trainable"] == phase.trainable.identity()
    saved.fill([box for box in optimizer.boxes(copies=True, moments=same_weights) if box.key in saved.shapes])
    optimizer.set_updates(checkpoint.updates if same_weights else 0)

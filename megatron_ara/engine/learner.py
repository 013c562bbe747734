"""What the loop and the checkpoints need of a model in training. A decoder's is Megatron's; an encoder has its own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from megatron_ara.data.packing import Row
from megatron_ara.engine.checkpoint import Checkpoint
from megatron_ara.engine.job import Job, Phase
from megatron_ara.engine.slots import Box
from megatron_ara.engine.tally import Tally
from megatron_ara.engine.world import World


class Updater(Protocol):
    updates: int

    def boxes(self, copies: bool) -> Iterator[Box]:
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

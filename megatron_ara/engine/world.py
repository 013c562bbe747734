"""The ranks of a job, started by torchrun or alone, and how they agree."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_ara.common.errors import UserError
from megatron_ara.common.models import best_device
from megatron_ara.common.progress import note

T = TypeVar("T")

# Preparing terabytes takes days. A rank that dies closes its sockets, so this wait does not hide it.
PATIENT = timedelta(days=30)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    control: dist.ProcessGroup  # on the host, for small messages and long waits

    def note(self, message: str) -> None:
        if self.rank == 0:
            note(message)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. A mistake that one rank meets is raised on all."""
        try:
            outcome: tuple[Any, str | None] = work(), None
        except (UserError, OSError) as error:
            outcome = None, f"rank {self.rank}: {error}" if self.rank else str(error)
        results, mistakes = zip(*self.gather(outcome), strict=True)
        if mistake := next(filter(None, mistakes), None):
            raise UserError(mistake)
        return list(results)

    def once(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait, and give all of them its result."""
        results: list[Any] = self.together(work if self.rank == 0 else lambda: None)
        return results[0]


@contextmanager
def join_world() -> Iterator[World]:
    """Join the ranks that torchrun started, or be the only one. A process group that exists is used as it is."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    device, ours = best_device(), not dist.is_initialized()
    backend = "nccl" if device.type == "cuda" else "gloo"
    if ours and "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group(backend)
    elif ours:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    control = dist.new_group(backend="gloo", timeout=PATIENT)
    try:
        yield World(dist.get_rank(), dist.get_world_size(), device, control)
    finally:
        dist.destroy_process_group(None if ours else control)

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
from megatron_ara.common.files import differences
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

    def together(self, work: Callable[[], T]) -> T:
        """This rank's result of `work`, once all have theirs. A mistake that one rank meets is raised on all."""
        result: Any = None
        mistake = None
        try:
            result = work()
        except (UserError, OSError) as error:
            mistake = f"rank {self.rank}: {error}" if self.rank else str(error)
        if first := next(filter(None, self.gather(mistake)), None):
            raise UserError(first)
        return result

    def once(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait, and give all of them its result."""
        results: list[Any] = [self.together(work if self.rank == 0 else lambda: None)]
        dist.broadcast_object_list(results, group=self.control, group_src=0)
        return results[0]

    def require_same(self, what: str, value: Any) -> None:
        """Refuse, naming the rank and the difference, unless all ranks give the same JSON-like value."""
        values = self.gather(value)
        usual = max(values[0], values[-1], key=values.count)
        for rank, theirs in enumerate(values):
            if changes := differences(usual, theirs):
                raise UserError(f"rank {rank} has another {what} than rank {values.index(usual)}: {'; '.join(changes)}")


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

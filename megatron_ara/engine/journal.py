"""What a job writes down as it trains: metrics.jsonl, a line a step, and events.jsonl. Only rank 0 writes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson

from megatron_ara.common.files import write_bytes
from megatron_ara.common.progress import note
from megatron_ara.engine.job import Job, Json
from megatron_ara.engine.world import World

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"


def read_lines(path: Path) -> list[Json]:
    """The whole lines of a log; a job that is writing, or was killed, may have left part of one."""
    return [orjson.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.is_file() else []


class Journal:
    def __init__(self, folder: Path, writes: bool) -> None:
        self.folder, self.writes = folder, writes

    def rewind(self, step: int) -> None:
        """Forget the steps after `step`, which are about to be run again."""
        if self.writes:
            kept = [line for line in read_lines(self.folder / METRICS) if line["step"] <= step]
            write_bytes(self.folder / METRICS, b"".join(map(_encoded, kept)))
            write_bytes(self.folder / EVENTS, b"".join(map(_encoded, read_lines(self.folder / EVENTS))))

    def step(self, line: Json) -> None:
        self._append(METRICS, line)

    def event(self, kind: str, step: int, message: str, **details: object) -> None:
        if self.writes:
            note(message)
        self._append(EVENTS, {"event": kind, "step": step, "time": round(time.time()), "message": message} | details)

    def _append(self, name: str, line: Json) -> None:
        if self.writes:
            with (self.folder / name).open("ab") as file:
                file.write(_encoded(line))


@contextmanager
def open_journal(job: Job, world: World, step: int) -> Iterator[Journal]:
    journal = Journal(job.out, writes=world.rank == 0)
    journal.rewind(step)
    yield journal


def _encoded(line: Json) -> bytes:
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)

"""Writes that are whole or absent: everything is built beside its place and published by rename."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from megatron_ara.common.errors import UserError


def partial_path(target: Path) -> Path:
    """Where `target` is built until it is whole."""
    return target.with_name(f".{target.name}.partial")


def require_vacant(folder: Path) -> None:
    """Refuse, before any long work, an output folder that already holds something."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder: remove it or choose another place")


@contextmanager
def publish_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` if the block succeeds. Nothing is overwritten."""
    target = target.resolve()
    require_vacant(target)
    partial = partial_path(target)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path(path).write_bytes(content)
    partial_path(path).rename(path)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, orjson.dumps(value, default=str, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def read_json(path: Path) -> Any:
    try:
        return orjson.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def digest(value: object) -> str:
    """A hash of JSON-like data that does not depend on the order of its keys."""
    return hashlib.sha256(orjson.dumps(value, default=str, option=orjson.OPT_SORT_KEYS)).hexdigest()

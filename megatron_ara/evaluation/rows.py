"""A benchmark's rows, from the hub or from local files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ara.common.errors import UserError
from megatron_ara.common.files import digest
from megatron_ara.config.evaluation import Rows
from megatron_ara.corpus.paths import find_files, format_of
from megatron_ara.corpus.reader import Corpus, read_rows

_ABSENT: Any = object()


@dataclass(frozen=True)
class Row:
    """Columns are named in any letter case, and by any of the names that the published files use."""

    values: dict[str, Any]
    place: str
    subset: str | None = None  # of a hub data set, whose rows are scored as they are

    def get(self, *names: str) -> Any:
        return next((_inside(self.values, name) for name in names if self.has(name)), None)

    def has(self, name: str) -> bool:
        return _inside(self.values, name) is not _ABSENT

    def cell(self, *names: str) -> Any:
        if not any(map(self.has, names)):
            has = ", ".join(self.values)[:300]
            raise self.mistake(f"no column '{names[0]}' among {has}; name it under `columns`, and put the header first")
        return self.get(*names)

    def text(self, *names: str) -> str:
        value = self.cell(*names)
        if self.subset is None and (value is None or isinstance(value, dict | list) or not str(value).strip()):
            raise self.mistake(f"'{names[0]}' holds no text: fill it in, or remove the row")
        return str(value)

    def mistake(self, message: str) -> UserError:
        return UserError(f"{self.place}: {message}")


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    origin: str

    @property
    def version(self) -> str:
        return digest([(row.subset, row.values) for row in self.rows])[:12]


def _inside(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    if isinstance(value, list):
        value = {str(at): inner for at, inner in enumerate(value)}
    if not isinstance(value, dict):
        return _ABSENT
    folded = {key.casefold(): inner for key, inner in value.items()}
    first, _, rest = path.casefold().partition(".")
    return folded.get(path.casefold(), _inside(folded.get(first), rest) if rest else _ABSENT)


def local_table(source: Rows) -> Table:
    Corpus((), encoding=source.encoding)  # refuses an unknown encoding
    rows = [row for file in find_files([str(source.path)]) for row in _file_rows(file, source)] if source.path else []
    first = source.path or next(iter(source.line_files.values()))
    for column, file in source.line_files.items():
        lines = _lines(file, source.encoding)
        if file == first and not rows:
            rows = [Row({}, f"{file}, line {number}") for number in range(1, len(lines) + 1)]
        if len(lines) != len(rows):
            raise UserError(f"{file} has {len(lines):,} lines for the {len(rows):,} rows of {first}: they must match")
        for row, line in zip(rows, lines, strict=True):
            row.values[column] = line
    if not rows:
        raise UserError(f"{first} holds no rows")
    for row in rows:
        row.values.update({wanted: row.cell(given) for wanted, given in source.columns.items()})
    return Table(rows, str(first))


def _file_rows(file: Path, source: Rows) -> Iterator[Row]:
    tabular = format_of(file) in (".csv", ".tsv")
    for number, values in enumerate(read_rows(file, source.encoding), 1):
        if not isinstance(values, dict):
            raise UserError(f"{file}, row {number}: a row must be an object with named columns")
        if tabular:  # an empty cell is what the hub's files call null
            values = {column: cell if cell.strip() else None for column, cell in values.items()}
        yield Row(values, f"{file}, row {number}")


def _lines(file: Path, encoding: str) -> Sequence[str | int]:
    """Whole numbers if all of them are, as lm-eval expects of labels."""
    try:
        text = file.read_text(encoding).removeprefix("\ufeff").rstrip()
    except UnicodeError as error:
        raise UserError(f"{file} is not in {encoding}: name its `encoding`, such as windows-1256 or utf-16") from error
    lines = [line.strip() for line in text.split("\n")] if text else []
    return list(map(int, lines)) if all(line.isdecimal() and len(line) < 10 for line in lines) else lines


def hub_table(task: str, repository: str, subsets: Sequence[str], split: str) -> Table:
    """`repository` may also be a folder that holds a copy of one."""
    import datasets

    datasets.disable_progress_bars()
    rows = []
    for subset in subsets or [""]:
        with fetching(task):
            found = datasets.load_dataset(repository, subset or None, split=split).to_list()
        rows += [Row(values, f"{repository} {subset}, row {at}", subset) for at, values in enumerate(found, 1)]
    return Table(rows, repository)


@contextmanager
def fetching(task: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"{task} needs more packages ({error}): pip install 'lm-eval[ifeval,math]'") from error
    except Exception as error:  # datasets raises its own errors, its HTTP library's and the system's
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        mend = f"give a local file or a copy of the data set with --data {task}=PATH, or under eval.data"
        raise UserError(f"cannot load the data of {task} ({reason}); {mend}") from error

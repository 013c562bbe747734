"""A MODEL is a folder or a hub id; the steps see only folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ara.common.errors import UserError

_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja"]
_SMALL_FILES += ["modules.json", "*sentence_*.json", "[0-9]_*/config.json"]  # an embedding model's pooling
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json", "[0-9]_*/model.safetensors"]
_QUIET_SECONDS = 1


def model_folder(model: str | Path, weights: bool = True) -> Path:
    """The folder of `model`, downloaded if it is a hub id. Code and pickles are never fetched."""
    if Path(model).is_dir():
        return Path(model)
    if isinstance(model, Path) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise UserError(f"the model folder {model} does not exist")
    with hub_errors(f"'{model}' is not a folder, and the Hugging Face hub did not give it"):
        return download(model, allow_patterns=_SMALL_FILES + _WEIGHT_FILES * weights)


def download(repository: str, **which: Any) -> Path:
    """A snapshot in the hub's cache. Its bars come late, so that files that are already there show none."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS})

        def display(self, *arguments: Any, **options: Any) -> Any:  # a new title would be drawn despite the delay
            return self.format_dict["elapsed"] >= _QUIET_SECONDS and super().display(*arguments, **options)

    return Path(snapshot_download(repository, tqdm_class=LateBar, **which))


@contextmanager
def hub_errors(message: str) -> Iterator[None]:
    """A download that fails ends in `message` and its reason."""
    try:
        yield
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{message}: {reason}") from error


def hub_id(folder: Path) -> str | None:
    """The id that a folder in the hub's cache was downloaded by: it is models--OWNER--NAME/snapshots/COMMIT."""
    kind, *names = folder.parent.parent.name.split("--")
    return "/".join(names) if kind == "models" and folder.parent.name == "snapshots" else None

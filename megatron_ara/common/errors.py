"""The one exception that the command line shows without a traceback."""

import difflib
import importlib
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or key, and the mend."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"the choices are {', '.join(names)}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{error.name} is not installed: run {install_command(extra)}") from error


def install_command(extra: str) -> str:
    """Names the extra's own packages: there may be no checkout, and our name is not ours in any index."""
    from importlib.metadata import requires

    declared = (line.partition(";") for line in requires("megatron_ara") or ())
    packages = [package.strip() for package, _, marker in declared if f'extra == "{extra}"' in marker]
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])

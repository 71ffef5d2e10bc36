"""Imports a package that only one of the extras installs."""

import importlib
from typing import Any

from exlkit.util.errors import ExlkitError


def import_extra(module: str, purpose: str, requirement: str) -> Any:
    """Import a module, or raise an error that says `purpose` needs pip to install `requirement`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ExlkitError(
            f"{purpose} needs {package} ({error}). "
            f"In exlkit's folder, run: pip install {requirement}"
        ) from None

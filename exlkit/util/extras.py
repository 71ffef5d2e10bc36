"""Imports a package that only one of the extras installs."""

import importlib
from typing import Any

from exlkit.util.errors import ExlkitError


def import_extra(module: str, purpose: str, install: str) -> Any:
    """`install` is what to give pip."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ExlkitError(
            f"{purpose} needs {module.partition('.')[0]} ({error}). "
            f"In exlkit's folder, run: pip install {install}"
        ) from None

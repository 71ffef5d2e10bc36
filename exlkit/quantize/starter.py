"""The small model that runs when none is named."""

import logging
import os
import sys
from pathlib import Path

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.hub import download
from exlkit.quantize.convert import make_recipe, quantize
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import ShowProgress

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    if chosen := os.environ.get("EXLKIT_CACHE"):
        return Path(chosen)
    if base := os.environ.get("XDG_CACHE_HOME"):
        return Path(base, "exlkit")
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home(), "exlkit")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "exlkit"


def starter_folder(progress: ShowProgress) -> Path:
    """Once it exists, nothing touches the network."""
    folder = cache_folder() / "SmolLM2-135M-Instruct-exl2-6bit"
    if not (folder / "config.json").exists():
        _log.info("Downloading %s (270 MB) and converting it, once, into %s", STARTER, folder)
        source = Checkpoint(download(STARTER, None, progress is True))
        try:
            quantize(source, folder, make_recipe(source.architecture, "exl2", 6, 32), progress)
        except ExlkitError:
            if not (folder / "config.json").exists():  # or another process got there first
                raise
    return folder

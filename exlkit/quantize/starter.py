"""The small model that runs when none is named."""

import logging
import os
import sys
from pathlib import Path

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.hub import download
from exlkit.quantize.convert import quantize
from exlkit.quantize.recipe import make_recipe
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import ShowProgress

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Return the folder in which exlkit keeps what it has made, by each system's convention."""
    if folder := os.environ.get("EXLKIT_CACHE"):
        return Path(folder)
    if base := os.environ.get("XDG_CACHE_HOME"):
        return Path(base, "exlkit")
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home(), "exlkit")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "exlkit"


def starter_folder(progress: ShowProgress) -> Path:
    """Return the starter model's folder. Only the first call, which makes it, uses the network."""
    folder = cache_folder() / "SmolLM2-135M-Instruct-exl2-6bit"
    if not (folder / "config.json").exists():
        _log.info("Downloading %s (270 MB) and converting it, once, into %s", STARTER, folder)
        source = Checkpoint(download(STARTER, None, progress))
        recipe = make_recipe(source.decoder, "exl2", bits=6, group_size=32)
        try:
            quantize(source, folder, recipe, progress)
        except ExlkitError:
            # If another process made it meanwhile, this one's failure to save does not matter.
            if not (folder / "config.json").exists():
                raise
    return folder

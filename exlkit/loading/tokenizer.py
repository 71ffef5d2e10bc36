"""Loads a model's tokenizer without the model."""

import os

from exlkit.checkpoint.hub import find_folder
from exlkit.text.table import TokenTable
from exlkit.text.tokenizer import Tokenizer
from exlkit.util.errors import CheckpointError, errors_as
from exlkit.util.files import unreadable
from exlkit.util.progress import stderr_is_terminal


def load_tokenizer(model: str | os.PathLike[str]) -> Tokenizer:
    """Return the tokenizer of a model folder or a hub name. No weights are read or downloaded.

    Raises `CheckpointError` if the tokenizer's files cannot be found or are damaged.
    """
    with errors_as(CheckpointError):
        folder = find_folder(model, stderr_is_terminal(), weights=False)
        try:
            table = TokenTable(folder)
        except OSError as error:
            raise unreadable(folder, error) from None
        table.encode("")  # A damaged file should fail here, and not on the first text.
    return Tokenizer(table)

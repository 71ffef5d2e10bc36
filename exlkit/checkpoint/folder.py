"""A model folder, opened and checked without reading its weights."""

import os
from pathlib import Path

from exlkit.checkpoint.eos import eos_by_file, token_problems
from exlkit.checkpoint.formats.settings import read_quant_settings
from exlkit.checkpoint.tensors import Tensors, no_weights, weight_files
from exlkit.checkpoint.vision import split_config
from exlkit.checkpoint.weights import Weights
from exlkit.families.architecture import read_architecture
from exlkit.families.rope import read_rope
from exlkit.text.table import TokenTable
from exlkit.util.errors import ExlkitError, Problems
from exlkit.util.files import JsonObject, unreadable


class Checkpoint:
    """Making one reports every problem that it can find at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        problems = Problems()
        try:
            if not os.path.lexists(folder / "config.json") and not weight_files(folder):
                raise _no_config(folder)  # it is no model at all, and the rest would be noise
            with problems.collect():
                self._read_model(problems)
            with problems.collect():
                self.generation_config = JsonObject.read_if_present(
                    folder / "generation_config.json"
                )
            with problems.collect():
                self.tokens = TokenTable(folder)
        except OSError as error:
            raise unreadable(folder, error) from None
        if all(hasattr(self, name) for name in ("architecture", "generation_config", "tokens")):
            with problems.collect():
                self.eos_by_file = eos_by_file(
                    self.whole_config, self.generation_config, self.tokens
                )
                problems.messages += token_problems(
                    self.eos_by_file, self.tokens, self.architecture.vocab_size
                )
        problems.raise_any()

    def _read_model(self, problems: Problems) -> None:
        tensors = settings = None
        with problems.collect():
            tensors = Tensors.in_folder(self.folder)
        if not os.path.lexists(self.folder / "config.json"):
            raise _no_config(self.folder)
        self.whole_config = JsonObject.read(self.folder / "config.json")
        with problems.collect():
            settings = read_quant_settings(self.folder, self.whole_config)
        self.config, self.vision = split_config(self.whole_config)  # the text model's own
        self.architecture = read_architecture(self.config)
        with problems.collect():
            self.rope = read_rope(self.config)
            if self.vision and sum(self.vision.rope_sections) not in (0, self.rope.dims // 2):
                raise ExlkitError(
                    f"{self.config.source}: mrope_section is {list(self.vision.rope_sections)}, "
                    f"and should add up to {self.rope.dims // 2}, which is half of a head."
                )
        if tensors is not None and settings is not None:
            self.weights = Weights(tensors, self.architecture, settings)


def _no_config(folder: Path) -> ExlkitError:
    nested = [*folder.glob("*/config.json"), *folder.glob("*/*/config.json")]
    if nested:
        advice = f"Did you mean {min(nested).parent}?"
    elif weight_files(folder):
        advice = "Copy it from the model's repository."
    else:
        advice = str(no_weights(folder)).replace(str(folder), "It", 1)
    return ExlkitError(f"{folder} has no config.json. {advice}")

"""A model's folder, opened and checked without reading its weights."""

import os
from pathlib import Path

from exlkit.checkpoint.eos import eos_by_file, token_problems
from exlkit.checkpoint.formats.settings import read_quant_settings
from exlkit.checkpoint.tensors import Tensors, no_weights, weight_files
from exlkit.checkpoint.vision import split_config
from exlkit.checkpoint.weights import Weights
from exlkit.families.architecture import read_architecture
from exlkit.families.registry import complete_config, read_decoder, read_ropes, text_only_class
from exlkit.text.table import TokenTable
from exlkit.util.errors import CheckpointError, Problems, errors_as
from exlkit.util.files import JsonObject, unreadable


class Checkpoint:
    """A model's configs, vocabulary and weights, checked against each other.

    Making one raises a `CheckpointError` that lists every problem that it can find.

    Attributes:
        whole_config: config.json as it is stored.
        config: The text model's part of it, with its family's defaults filled in.
        decoder: The text model's description.
        ropes: The RoPEs that its layers use. The first, which is also `rope`, is the main one.
        vision: How the model takes images, or None if exlkit cannot give it any.
        text_only_class: The model's class, if it has a vision tower that exlkit does not run.
        eos_by_file: The EOS ids that each file names.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with errors_as(CheckpointError):
            try:
                self._read_all()
            except OSError as error:
                raise unreadable(folder, error) from None

    def _read_all(self) -> None:
        folder = self.folder
        if not os.path.lexists(folder / "config.json") and not weight_files(folder):
            raise _no_config(folder)  # it is no model at all, and other problems would be noise
        problems = Problems()
        with problems.collect():
            self._read_model(problems)
        with problems.collect():
            self.generation_config = JsonObject.read_if_present(folder / "generation_config.json")
        with problems.collect():
            self.tokens = TokenTable(folder)
        if all(hasattr(self, name) for name in ("decoder", "generation_config", "tokens")):
            with problems.collect():
                self.eos_by_file = eos_by_file(
                    self.whole_config, self.generation_config, self.tokens
                )
                problems.messages += token_problems(
                    self.eos_by_file, self.tokens, self.decoder.vocab_size
                )
        problems.raise_any()

    def _read_model(self, problems: Problems) -> None:
        """Read config.json and the weights' headers. A problem that ends the checks is raised."""
        tensors = None
        with problems.collect():
            tensors = Tensors.in_folder(self.folder)
        if not os.path.lexists(self.folder / "config.json"):
            raise _no_config(self.folder)
        self.whole_config = JsonObject.read(self.folder / "config.json")
        settings = None
        with problems.collect():
            settings = read_quant_settings(self.folder, self.whole_config)
        text_config, self.vision = split_config(self.whole_config)
        self.text_only_class = text_only_class(self.whole_config)
        self.config = complete_config(text_config)
        self.decoder = read_decoder(self.config)
        self.architecture = read_architecture(self.config)
        with problems.collect():
            self.ropes = read_ropes(self.config)
            self.rope = self.ropes[0]
            self._check_rope_sections()
        if tensors is not None and settings is not None:
            self.weights = Weights(tensors, self.decoder, settings)

    def _check_rope_sections(self) -> None:
        pairs = self.rope.dims // 2
        if self.vision and sum(self.vision.rope_sections) not in (0, pairs):
            raise CheckpointError(
                f"{self.config.source}: mrope_section is {list(self.vision.rope_sections)}, "
                f"and should add up to {pairs}, which is half of a head."
            )


def _no_config(folder: Path) -> CheckpointError:
    nested = [*folder.glob("*/config.json"), *folder.glob("*/*/config.json")]
    if nested:
        advice = f"Did you mean {min(nested).parent}?"
    elif (folder / "adapter_config.json").exists():
        advice = "It is a LoRA adapter: give its base model, and give this folder as lora."
    elif weight_files(folder):
        advice = "Copy it from the model's repository."
    else:
        advice = str(no_weights(folder)).replace(str(folder), "It", 1)
    return CheckpointError(f"{folder} has no config.json. {advice}")

"""A model's folder, opened and checked without reading its weights."""

import os
from pathlib import Path

from exlkit.checkpoint.eos import eos_by_file, token_problems
from exlkit.checkpoint.estimate import choose_scheme, estimate_tensors
from exlkit.checkpoint.formats.settings import QuantSettings, read_quant_settings
from exlkit.checkpoint.tensors import Tensors, no_weights, weight_files
from exlkit.checkpoint.vision import split_config, tower_names
from exlkit.checkpoint.weights import Weights
from exlkit.families.registry import complete_config, read_decoder, read_ropes, text_only_class
from exlkit.text.table import TokenTable
from exlkit.util.errors import CheckpointError, Problems, errors_as
from exlkit.util.files import JsonObject, unreadable


class Checkpoint:
    """A model's configs, vocabulary and weights, checked against each other.

    Making one raises a `CheckpointError` that lists every problem that it can find.

    A checkpoint that is only to be described needs no weights. `headers` then stands for the files
    of weights, or with `estimated` the tensors are worked out from the config, at its own width or
    at `bits`. Such a checkpoint needs no vocabulary either.

    Attributes:
        whole_config: config.json as it is stored.
        config: The text model's part of it, with its family's defaults filled in.
        decoder: The text model's description.
        ropes: The RoPEs that its layers use. The first, which is also `rope`, is the main one.
        vision: How the model takes images, or None if exlkit cannot give it any.
        text_only_class: The model's class, if it has a vision tower that exlkit does not run.
        eos_by_file: The EOS ids that each file names.
    """

    def __init__(
        self,
        folder: Path,
        *,
        headers: Tensors | None = None,
        estimated: bool = False,
        bits: float | None = None,
    ) -> None:
        self.folder = folder
        self.is_estimated = estimated
        self._headers = headers
        self._bits = bits
        with errors_as(CheckpointError):
            try:
                self._read_all()
            except OSError as error:
                raise unreadable(folder, error) from None

    def _read_all(self) -> None:
        folder = self.folder
        if not os.path.lexists(folder / "config.json") and not weight_files(folder):
            raise _no_config(folder)  # it is no model at all, and other problems would be noise
        needs_vocabulary = self._headers is None and not self.is_estimated
        problems = Problems()
        with problems.collect():
            self._read_model(problems)
        with problems.collect():
            self.generation_config = JsonObject.read_if_present(folder / "generation_config.json")
        with problems.collect():
            self.tokens = TokenTable(folder, needs_vocabulary=needs_vocabulary)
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
        tensors = self._headers
        if tensors is None and (not self.is_estimated or weight_files(self.folder)):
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
        with problems.collect():
            self.ropes = read_ropes(self.config)
            self.rope = self.ropes[0]
            self._check_rope_sections()
        if settings is None:
            return
        if self.is_estimated:
            self.weights = self._estimate_weights(settings, tensors)
        elif tensors is not None:
            self.weights = Weights(tensors, self.decoder, settings)

    def _estimate_weights(self, settings: QuantSettings, stored: Tensors | None) -> Weights:
        """Return weights of the config's shape, with the stored vision tower if there is one."""
        tower = {}
        if stored is not None and self.vision is not None:
            tower = {name: stored.entries[name] for name in tower_names(stored.entries)}
        scheme = choose_scheme(self.whole_config, settings, self._bits)
        tensors = estimate_tensors(self.folder / "config.json", self.decoder, scheme, tower)
        # The stored settings may be those of another format.
        return Weights(tensors, self.decoder, QuantSettings())

    def _check_rope_sections(self) -> None:
        pairs = self.rope.dims // 2
        if self.vision and sum(self.vision.rope_sections) not in (0, pairs):
            raise CheckpointError(
                f"{self.config.source}: mrope_section is {list(self.vision.rope_sections)}, "
                f"and should add up to {pairs}, which is half of a head."
            )


def holds_only_configs(folder: Path) -> bool:
    """Return whether a folder has config.json and nothing but other configs beside it.

    A folder with more, such as a tokenizer, was meant to be a whole model and has lost its weights.
    """
    try:
        names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError:
        return False
    return "config.json" in names and all(name.endswith("config.json") for name in names)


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

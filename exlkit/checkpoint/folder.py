"""A model folder, opened and checked without reading its weights."""

from pathlib import Path

from exlkit.checkpoint.architecture import read_architecture
from exlkit.checkpoint.eos import eos_by_file
from exlkit.checkpoint.rope import read_rope
from exlkit.checkpoint.settings import read_quant_settings
from exlkit.checkpoint.vision import split_config
from exlkit.checkpoint.weights import Weights
from exlkit.errors import ExlkitError
from exlkit.files import Fields, unreadable
from exlkit.text.tokenizer import TokenTable


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            if not (folder / "config.json").exists():
                raise _no_config(folder)
            self.whole_config = Fields.read(folder / "config.json")
            self.config, self.vision = split_config(self.whole_config)  # the text model's own
            self.architecture = read_architecture(self.config)
            self.rope = read_rope(self.config)
            settings = read_quant_settings(folder, self.whole_config)
            self.weights = Weights(folder, self.architecture, settings)
            self.generation_config = Fields.read_if_present(folder / "generation_config.json")
            self.tokens = TokenTable(folder)
        except OSError as error:
            raise unreadable(folder, error) from None
        if self.vision and sum(self.vision.rope_sections) not in (0, self.rope.dims // 2):
            raise ExlkitError(
                f"{self.config.source}: mrope_section is {list(self.vision.rope_sections)}, and "
                f"should add up to {self.rope.dims // 2}, which is half of a head."
            )
        self.eos_by_file = eos_by_file(self.whole_config, self.generation_config, self.tokens)


def _no_config(folder: Path) -> ExlkitError:
    nested = [*folder.glob("*/config.json"), *folder.glob("*/*/config.json")]
    if nested:
        advice = f"Did you mean {min(nested).parent}?"
    elif any(folder.glob("*.safetensors")):
        advice = "Copy it from the model's repository."
    else:
        advice = (
            "Name a model's own folder. EXL2 repositories often keep each bitrate on a branch: "
            "name one, as in NAME@4.0bpw."
        )
    return ExlkitError(f"{folder} has no config.json. {advice}")

"""A model folder, opened and checked without reading its weights."""

from pathlib import Path

from exlkit.checkpoint.architecture import read_architecture
from exlkit.checkpoint.eos import eos_by_file
from exlkit.checkpoint.rope import read_rope
from exlkit.checkpoint.settings import read_quant_settings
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
            self.config = Fields.read(folder / "config.json")
            self.architecture = read_architecture(self.config)
            self.rope = read_rope(self.config)
            settings = read_quant_settings(folder, self.config)
            self.weights = Weights(folder, self.architecture, settings)
            self.generation_config = Fields.read_if_present(folder / "generation_config.json")
            self.tokens = TokenTable(folder)
        except OSError as error:
            raise unreadable(folder, error) from None
        self.eos_by_file = eos_by_file(self.config, self.generation_config, self.tokens)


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

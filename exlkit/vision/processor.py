"""transformers' image processor, which resizes an image and cuts it into tiles or patches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exlkit.util.errors import CheckpointError, ExlkitError, did_you_mean, errors_as
from exlkit.util.files import JsonObject


@errors_as(CheckpointError)
def read_processor_config(folder: Path) -> JsonObject:
    """Return the image processor's settings, from where new or old checkpoints keep them."""
    combined = JsonObject.read_if_present(folder / "processor_config.json")
    config = combined.get_object("image_processor")
    if config.values:
        return config
    return JsonObject.read(folder / "preprocessor_config.json")


def load_processor(transformers: Any, folder: Path, options: Mapping[str, Any]) -> Any:
    """Return the processor's PIL variant, which needs no torchvision, with `options` applied."""
    config = read_processor_config(folder)
    with errors_as(CheckpointError):
        name = config.get_str("image_processor_type").removesuffix("Fast").removesuffix("Pil")
        # Early Qwen2.5-VL files name a class that was later merged into Qwen2-VL's.
        class_name = name.replace("Qwen2_5_VL", "Qwen2VL") + "Pil"
        processor_class = getattr(transformers, class_name, None)
        if processor_class is None or not name.endswith("ImageProcessor"):
            raise config.invalid("image_processor_type", "one that transformers has")
    known_keys = {*processor_class.valid_kwargs.__annotations__, *config.values}
    for key, value in options.items():
        # The processor would take any text for true.
        if key.startswith("do_") and isinstance(value, str) and value.lower() != "true":
            raise ExlkitError(
                f"image_options has the text {value!r} for {key}. Write true or false, unquoted."
            )
        if key not in known_keys:
            raise ExlkitError(
                f"image_options has {key}, which {name} lacks. {did_you_mean(key, known_keys)}"
            )
    try:
        return processor_class.from_dict({**config.values, **options})
    except (ValueError, TypeError) as error:
        raise ExlkitError(f"{config.source}, with image_options, cannot be used: {error}") from None

"""Opens an image as a person would see it: upright, opaque and in RGB."""

import base64
import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.extras import import_extra
from exlkit.util.files import read_bytes

INSTALL = '".[vision]"'
MAX_PIXELS = 64_000_000

# Not all that Pillow knows: for EPS it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def open_image(source: object) -> Any:
    """`source` is a path, a data URL, a file's bytes, or a PIL image."""
    pillow = import_extra("PIL.Image", "An image", INSTALL)
    name, image = "The image", source
    try:
        if not isinstance(source, pillow.Image):
            name, data = _read(source)
            with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
                image = pillow.open(io.BytesIO(data), formats=_FORMATS)
        return _as_seen(pillow, image, name)
    except ExlkitError:
        raise
    except pillow.DecompressionBombError:
        raise _too_large(name, "far more") from None
    except pillow.UnidentifiedImageError:
        raise ExlkitError(f"{name} is not a {', '.join(_FORMATS)} file. Convert it.") from None
    except Exception as error:  # decoders raise OSError, ValueError, SyntaxError and more
        raise ExlkitError(f"{name} is damaged: {error}.") from None


def _read(source: object) -> tuple[str, bytes]:
    if isinstance(source, bytes):
        return "The image", source
    if isinstance(source, str) and source.startswith("data:"):
        header, _, payload = source.partition(",")
        if not header.endswith(";base64"):
            raise ExlkitError("An image's data URL should be like data:image/png;base64,...")
        return "The image", base64.b64decode(payload)
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        raise ExlkitError(
            f"exlkit fetches no URL. Download {short_repr(source)} and pass the file."
        )
    if not isinstance(source, str | os.PathLike):
        raise ExlkitError(
            f"An image is {short_repr(source)}, and should be a path, data URL or PIL image."
        )
    path = Path(os.fspath(source).removeprefix("file://"))
    return str(path), read_bytes(path)


def _too_large(name: str, pixels: str) -> ExlkitError:
    return ExlkitError(
        f"{name} has {pixels} pixels, and the limit is {MAX_PIXELS:,}. Scale it down."
    )


def _as_seen(pillow: Any, image: Any, name: str) -> Any:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before any decoding
        raise _too_large(name, f"{image.width} x {image.height}")
    image = import_extra("PIL.ImageOps", "An image", INSTALL).exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")

"""Opens an image as a person would see it: upright, opaque and in RGB."""

import base64
import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from exlkit.util.errors import ExlkitError, RequestError, errors_as, short_repr
from exlkit.util.extras import import_extra
from exlkit.util.files import read_bytes

INSTALL = '".[vision]"'
MAX_PIXELS = 64_000_000

# Pillow knows more formats than these, but to open EPS it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# What a message calls an image that has no path.
_UNNAMED = "The image"


def open_image(source: object) -> Any:
    """Return a PIL image from a path, a data URL, a file's bytes or another PIL image.

    Raises `RequestError` if the image cannot be read, is damaged or is too large.
    """
    pillow = import_extra("PIL.Image", "An image", INSTALL)
    name = _UNNAMED
    try:
        if isinstance(source, pillow.Image):
            image = source
        else:
            name, data = _read(source)
            # Pillow warns of a large image, which is refused below with a better message.
            with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
                image = pillow.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:  # The header tells this, before any decoding.
            raise _too_large(name, f"{image.width} x {image.height}")
        return _to_upright_rgb(image)
    except ExlkitError:
        raise
    except pillow.DecompressionBombError:
        raise _too_large(name, "far more") from None
    except pillow.UnidentifiedImageError:
        raise RequestError(f"{name} is not a {', '.join(_FORMATS)} file. Convert it.") from None
    except Exception as error:  # Decoders raise OSError, ValueError, SyntaxError and more.
        raise RequestError(f"{name} is damaged: {error}.") from None


def open_image_or_video(source: object) -> Any:
    """Return a PIL image, or a tuple of them for a video, which is given as a tuple of frames."""
    if not isinstance(source, tuple):
        return open_image(source)
    frames = tuple(open_image(frame) for frame in source)
    if not frames:
        raise RequestError("A video has no frames. Give it at least one.")
    for index, frame in enumerate(frames):
        if frame.size != frames[0].size:
            raise RequestError(
                f"Frame {index} of a video is {frame.width} x {frame.height}, and frame 0 is "
                f"{frames[0].width} x {frames[0].height}. Give them all one size."
            )
    return frames


def _read(source: object) -> tuple[str, bytes]:
    """Return what messages should call an image, and the bytes of its file."""
    if isinstance(source, bytes):
        return _UNNAMED, source
    if isinstance(source, str) and source.startswith("data:"):
        header, _, payload = source.partition(",")
        if not header.endswith(";base64"):
            raise RequestError("An image's data URL should be like data:image/png;base64,...")
        return _UNNAMED, base64.b64decode(payload)
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        raise RequestError(
            f"exlkit fetches no URL. Download {short_repr(source)} and pass the file."
        )
    if not isinstance(source, str | os.PathLike):
        raise RequestError(
            f"An image is {short_repr(source)}, and should be a path, data URL or PIL image."
        )
    path = Path(os.fspath(source).removeprefix("file://"))
    with errors_as(RequestError):
        return str(path), read_bytes(path)


def _too_large(name: str, pixels: str) -> RequestError:
    return RequestError(
        f"{name} has {pixels} pixels, and the limit is {MAX_PIXELS:,}. Scale it down."
    )


def _to_upright_rgb(image: Any) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # This is 16-bit grey, which Pillow would clip to white.
        grey = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")

"""Opens an image as a person would see it: upright, opaque and in RGB."""

import base64
import io
import logging
import os
import re
import struct
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import unquote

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
_BARE_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]{256,}")

_BITS_PER_SAMPLE_TAG, _PHOTOMETRIC_TAG, _ORIENTATION_TAG = 258, 262, 274
_WHITE_IS_ZERO = 0
# By EXIF orientation, Pillow's name for what turns the image upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

_log = logging.getLogger(__name__)


def open_image(source: object) -> Any:
    """Return a PIL image from a path, a data URL, a file's bytes or another PIL image.

    Raises `RequestError` if the image cannot be read, is damaged or is too large.
    """
    pillow = import_extra("PIL.Image", "An image", INSTALL)
    name = _UNNAMED
    try:
        if isinstance(source, pillow.Image):
            image = source
            if getattr(image, "tile", None) and image.fp is None:
                raise RequestError(f"{name} was closed before it was read. Call its load() first.")
        else:
            name, data = _read(source)
            # Pillow warns of a large image, which is refused below with a better message.
            with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
                image = pillow.open(io.BytesIO(data), formats=_FORMATS)
            if image.format == "TIFF" and image.is_animated:
                _log.warning("%s has several pages, and only the first is read.", name)
        if image.width * image.height > MAX_PIXELS:  # The header tells this, before any decoding.
            raise _too_large(name, f"{image.width} x {image.height}")
        return _to_upright_rgb(image, name)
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
    location = os.fspath(source)
    path = Path(location.removeprefix("file://"))
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        if _BARE_BASE64.fullmatch(location):
            raise RequestError(
                f"An image is {short_repr(source)}, which looks like base64. "
                "Put data:image/png;base64, before it."
            )
        if location.startswith("file://"):
            path = Path(unquote(str(path)))
    with errors_as(RequestError):
        return str(path), read_bytes(path)


def _too_large(name: str, pixels: str) -> RequestError:
    return RequestError(
        f"{name} has {pixels} pixels, and the limit is {MAX_PIXELS:,}. Scale it down."
    )


def _to_upright_rgb(image: Any, name: str) -> Any:
    from PIL import Image

    image.load()  # This already turns a TIFF upright.
    turn = _TURNS.get(_orientation(image))
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bit_grey(image, name)
    if turn is not None:
        image = image.transpose(Image.Transpose[turn])
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    upright = image.convert("RGB")
    upright.info = {}  # The orientation in it no longer applies.
    return upright


def _orientation(image: Any) -> Any:
    """Return the EXIF orientation, or None. Viewers ignore EXIF data that they cannot read.

    Pillow's `exif_transpose` would also write all tags back, which fails for a camera's odd ones.
    """
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except (SyntaxError, struct.error):
        return None


def _to_8_bit_grey(image: Any, name: str) -> Any:
    """Scale grey of more than 8 bits, which Pillow would clip."""
    from PIL import Image

    values = np.nan_to_num(np.asarray(image))
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode in ("I", "F"):
        # Nothing says which value is white here, so the usual one must at least be plausible.
        # Resampling can overshoot it somewhat.
        bits = 16 if image.mode == "I" else 8
        peak = values.max()
        if peak != 0 and not 2 ** (bits - 8) < peak < 2 ** (bits + 1):
            raise RequestError(
                f"{name} has 32-bit grey values of up to {peak:g}, and does not say which is "
                "white. Convert it to 8 bits."
            )
    else:
        bits = tiff_tags.get(_BITS_PER_SAMPLE_TAG, [16])[0]
    grey = (values.clip(0, 2**bits - 1) // 2 ** (bits - 8)).astype(np.uint8)
    if tiff_tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)

"""Image files as people have them, apart from any model."""

import base64
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps
from vision_reference import encoded, picture

from exlkit import ExlkitError
from exlkit.vision.images import open_image

SHORT, TEXT = 3, 2  # TIFF's types


def tiff(tags, data=b""):
    """Return a TIFF structure, which EXIF is too. A tag is its number, its type and one value."""
    entries = [struct.pack("<HHII", number, kind, 1, value) for number, kind, value in tags]
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    return header + data + struct.pack("<H", len(tags)) + b"".join(entries) + bytes(4)


def grey_tiff(bits, photometric, data):
    fields = {256: 2, 257: 2, 258: bits, 259: 1, 262: photometric, 273: 8, 279: len(data)}
    return tiff([(number, SHORT, value) for number, value in fields.items()], data)


def flat(value, dtype):
    return Image.fromarray(np.full((2, 2), value, dtype))


def test_files_come_out_as_a_person_sees_them():
    upright = picture(30, 20)
    (exif := Image.Exif())[0x0112] = 6
    sideways = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert open_image(sideways).tobytes() == upright.tobytes()
    palette = Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 200, 10, 10])
    for data, colour in [
        (encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("LA", (2, 2), (0, 128))), (127, 127, 127)),
        (encoded(Image.new("L", (2, 2), 90)), (90, 90, 90)),
        (encoded(flat(0x8000, np.uint16)), (128, 128, 128)),
        (encoded(flat(0x1000, np.uint16), transparency=0x1000), (255, 255, 255)),
        (grey_tiff(12, 1, b"\x80\x08\x00" * 2), (128, 128, 128)),
        (grey_tiff(16, 0, b"\x00\x10" * 4), (239, 239, 239)),
        (encoded(flat(0x8000, np.int32), "TIFF"), (128, 128, 128)),
        (encoded(flat(90, np.float32), "TIFF"), (90, 90, 90)),
        (flat(260, np.float32), (255, 255, 255)),
        (flat(0, np.float32), (0, 0, 0)),
        (Image.fromarray(np.array([[90, np.nan]], np.float32)), (90, 90, 90)),
        (encoded(palette), (200, 10, 10)),
        (encoded(palette, "GIF", transparency=1), (255, 255, 255)),
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ]:
        assert open_image(data).getpixel((0, 0)) == pytest.approx(colour, abs=2)


def test_bad_images_are_refused(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(picture(99, 99)))
    with Image.open(tmp_path / "a.png") as closed:
        pass
    for source, named in [
        (encoded(picture(99, 99))[:200], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is not a JPEG"),
        (encoded(Image.new("1", (9000, 9000)))[:100], "9000 x 9000 pixels"),
        (encoded(Image.new("1", (20000, 20000)))[:100], "limit is 64,000,000"),
        (tmp_path / "absent.png", "absent.png"),
        ("http://127.0.0.1/a.png", "fetches no URL"),
        ("data:image/png;base64,A", "damaged"),
        (base64.b64encode(encoded(picture(99, 99))).decode(), "looks like base64"),
        (closed, "closed before it was read"),
        (flat(255, np.int32), "up to 255, and does not say which is white"),
        (flat(1, np.float32), "which is white"),
        (flat(65535, np.float32), "which is white"),
        (7, "should be a path"),
    ]:
        with pytest.raises(ExlkitError, match=named):
            open_image(source)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_as_pillow_turns_it_and_only_once(orientation, kind, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    picture(30, 20).save(path := tmp_path / "photo", kind, exif=exif)
    found = open_image(path)
    with Image.open(path) as stored:
        assert np.array_equal(found, ImageOps.exif_transpose(stored))
    assert np.array_equal(found, ImageOps.exif_transpose(found))


def test_odd_exif_does_not_spoil_good_pixels():
    resolution_as_text = b"Exif\0\0" + tiff([(274, SHORT, 6), (282, TEXT, ord("7"))])
    assert open_image(encoded(picture(30, 20), "JPEG", exif=resolution_as_text)).size == (20, 30)
    for unreadable in (b"Exif\0\0not a table", b"Exif\0\0II*\0"):
        assert open_image(encoded(picture(30, 20), exif=unreadable)).size == (30, 20)


def test_further_pages_get_a_warning(caplog):
    first, second = picture(8, 8), picture(8, 8, seed=1)
    open_image(encoded(first, "TIFF"))
    assert not caplog.text
    found = open_image(encoded(first, "TIFF", save_all=True, append_images=[second]))
    assert np.array_equal(found, first) and "only the first is read" in caplog.text


@pytest.mark.parametrize("name", ["my café.png", "100%25.png"])
def test_a_file_url_may_be_quoted_or_not(name, tmp_path):
    picture(8, 6).save(path := tmp_path / name)
    assert open_image(path.as_uri()).size == open_image(f"file://{path}").size == (8, 6)

import hashlib
import io
import random

import pytest
from PIL import ExifTags, Image, ImageOps

from tests.support.pictures import picture
from tuneyard.data.images import decoding, store
from tuneyard.data.images.decoding import ImageError, decode, measure
from tuneyard.data.images.store import ImageStore, ImageWriter, images_of


def noise(kind, size=(64, 40), **options):
    file = io.BytesIO()
    Image.frombytes("RGB", size, random.Random(0).randbytes(size[0] * size[1] * 3)).save(file, kind, **options)
    return file.getvalue()


def test_each_image_is_stored_once_and_found_across_files_and_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_BATCH_BYTES", 200)
    files = [picture((n, 0, 0), (10 + n, 5)) for n in range(9)]
    with ImageWriter(tmp_path / "a") as first, ImageWriter(tmp_path / "b") as second:
        hashes = [first.add(data) for data in files[:8] * 2] + [second.add(files[8])]
    assert hashes[:8] == hashes[8:16] == [hashlib.sha256(data).hexdigest() for data in files[:8]]
    assert (tmp_path / "a").read_bytes().count(files[3]) == 1
    images = ImageStore(tmp_path / "a", tmp_path / "b")
    assert [images.read(one) for one in hashes[8:]] == files
    assert images.size(hashes[-1]) == (18, 5)
    assert images.open(hashes[3]).getpixel((0, 0)) == (3, 0, 0)


def test_no_images_leave_no_file(tmp_path):
    (tmp_path / "a").write_bytes(b"of an earlier reading")
    with ImageWriter(tmp_path / "a"):
        pass
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_rotated_image_is_upright(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = noise(kind, exif=exif)
        assert decode(data).tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()
        assert measure(data) == decode(data).size == ((40, 64) if orientation > 4 else (64, 40))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (picture((0, 0, 0, 0), mode="RGBA"), (255, 255, 255)),
        (picture((0, 128), mode="LA"), (127, 127, 127)),
        (picture(0, mode="P", kind="GIF", transparency=0), (255, 255, 255)),
        (picture(0x4040, mode="I;16"), (64, 64, 64)),
        (picture(0.2, mode="F", kind="TIFF"), (51, 51, 51)),
        (picture((0, 255, 255, 0), mode="CMYK", kind="JPEG"), (255, 0, 0)),
    ],
    ids=["RGBA", "LA", "GIF", "16 bits", "floats", "CMYK"],
)
def test_every_mode_looks_as_it_does_in_a_viewer(data, colour):
    assert decode(data).getpixel((1, 1)) == colour


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "empty file"),
        (noise("JPEG")[:-400], "damaged or cut short"),
        (noise("PNG")[:-400], "damaged or cut short"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a JPEG, PNG"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC photo"),
        (picture(0, (8000, 7000), mode="1"), "8,000 × 7,000 pixels"),
        (bytes(decoding.MAX_IMAGE_BYTES + 1), "larger than 32 MiB"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_bad_image_is_refused_with_its_cause(data, fault):
    with pytest.raises(ImageError, match=fault):
        ImageWriter(None).add(data)


def test_a_row_names_its_images_in_order():
    first, second = ({"type": "image", "image": name} for name in "ab")
    prompt = [
        {"role": "system", "content": "Look."},
        {"role": "user", "content": [second, {"type": "text", "text": "or"}, first, second]},
    ]
    assert images_of(prompt) == images_of({"prompt": prompt, "answer": "a"}) == ["b", "a", "b"]
    assert images_of({"text": "no messages"}) == []

import io
import struct
import zlib
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from edgeattn import EdgeAttnError
from edgeattn.media.sources.images import decode_image, image_size, list_images, read_image
from edgeattn.media.sources.resolve import read_frames, resolve
from tests.support.media import number_of, numbered, posix_only, read_lines, write_image
from tests.support.tiny import picture

UPRIGHT = picture(96, 128, red=(16, 16, 64, 48))
TURN = Image.Transpose
STORED = {2: TURN.FLIP_LEFT_RIGHT, 3: TURN.ROTATE_180, 4: TURN.FLIP_TOP_BOTTOM, 5: TURN.TRANSPOSE}
STORED |= {6: TURN.ROTATE_90, 7: TURN.TRANSVERSE, 8: TURN.ROTATE_270}


def as_pillow(bgr):
    return Image.fromarray(bgr[..., ::-1])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_rotated_photo_gives_the_upright_boxes(detector, tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"photo{suffix}"
    exif[0x0112] = orientation
    as_pillow(UPRIGHT).transpose(STORED[orientation]).save(path, exif=exif.tobytes())
    (result,) = detector.stream(path)
    assert image_size(path) == result.bgr.shape[:2] == (96, 128)
    np.testing.assert_allclose(result.detections.xyxy, [[16, 16, 64, 48]], atol=2.1)


@pytest.mark.parametrize(
    ("stored", "seen"),
    [
        (np.full((2, 3), 77, np.uint8), [77, 77, 77]),
        (np.full((2, 3), 77 * 257, np.uint16), [77, 77, 77]),
        (np.full((2, 3, 3), [2570, 5140, 7710], np.uint16), [10, 20, 30]),
        (np.full((2, 3, 4), [10, 20, 30, 255], np.uint8), [10, 20, 30]),
        (np.full((2, 3, 4), [10, 20, 30, 0], np.uint8), [255, 255, 255]),
    ],
)
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_depths_and_channels_look_as_in_a_viewer(tmp_path, stored, seen, suffix):
    bgr = read_image(write_image(tmp_path / f"a{suffix}", stored))
    assert bgr.dtype == np.uint8 and bgr.tolist() == [[seen] * 3] * 2


@pytest.mark.parametrize(("mode", "options"), [("CMYK", {}), ("RGB", {"progressive": True}), ("L", {})])
def test_jpeg_variants(tmp_path, mode, options):
    as_pillow(UPRIGHT).convert(mode).save(tmp_path / "a.jpg", quality=95, **options)
    expected = np.asarray(as_pillow(UPRIGHT).convert(mode).convert("RGB"))[..., ::-1]
    assert cv2.absdiff(read_image(tmp_path / "a.jpg"), expected).mean() < 3


@pytest.mark.parametrize("size_hw", [(1, 1), (10, 20000), (20000, 10)])
def test_extreme_shapes_run_and_save(detect, size_hw):
    write_image("a.png", picture(*size_hw, red=(0, 0, *size_hw[::-1])))
    assert detect("a.png", "--save", "out").code == 0
    assert image_size("out/a.png") == size_hw


def test_an_oversized_image_is_refused_by_its_header():
    jpeg = bytearray(cv2.imencode(".jpg", UPRIGHT)[1])
    struct.pack_into(">HH", jpeg, jpeg.find(b"\xff\xc0") + 5, 60000, 60000)
    png = bytearray(cv2.imencode(".png", UPRIGHT)[1])
    struct.pack_into(">II", png, 16, 60000, 60000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for content in jpeg, png:
        with pytest.raises(EdgeAttnError, match="limit of 160 megapixels"):
            decode_image(bytes(content), "huge")


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_cut_file_is_an_error_not_a_grey_picture(suffix):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    content = cv2.imencode(suffix, noise)[1].tobytes()
    with pytest.raises(EdgeAttnError, match=r"half.*cut short"):
        decode_image(content[: len(content) // 2], "half")


def test_a_jpeg_with_a_hole_is_an_error_but_padding_is_not():
    noise = np.random.default_rng(0).integers(0, 255, (128, 128, 3), np.uint8)
    content = cv2.imencode(".jpg", noise)[1].tobytes()
    for damaged in content[:4000] + bytes(8000) + content[12000:], content[:4000] + content[12000:]:
        with pytest.raises(EdgeAttnError, match="damaged"):
            decode_image(damaged, "hole")
    for padded in content[:-2] + bytes(2000) + content[-2:], content + b"a motion photo's video":
        assert np.array_equal(decode_image(padded, "padded"), decode_image(content, "whole"))


def test_a_bitmap_with_an_unused_alpha_byte_is_opaque():
    header = struct.pack("<IiiHHI20x4I68x", 124, 1, 1, 1, 32, 3, 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    content = b"BM" + struct.pack("<I4xI", 142, 138) + header + bytes([10, 20, 30, 0])
    assert decode_image(content, "a.bmp").tolist() == [[[10, 20, 30]]]


@pytest.mark.parametrize("suffix", [".tif", ".webp", ".png"])
def test_every_page_is_a_frame(detector, tmp_path, suffix):
    first, *rest = (as_pillow(numbered(number)) for number in range(3))
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=rest, lossless=True)
    write_image(tmp_path / "b.jpg", numbered(7))
    seen = [(result.index, number_of(result)) for result in detector.stream(tmp_path)]
    assert seen == [(0, 0), (1, 1), (2, 2), (0, 7)]


def test_a_thumbnail_is_not_a_page(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(str(tmp_path / "a.tif"), new=True) as file:
        for reduced in 0, 1:
            as_pillow(UPRIGHT).save(file, "TIFF", tiffinfo={254: reduced})
            file.newFrame()
    assert len(list(read_frames(tmp_path))) == 1


@posix_only
def test_linked_folders_are_listed_once(tmp_path):
    for name in "set/real/a.jpg", "disk/b.jpg", "beside.jpg":
        write_image(tmp_path / name)
    links = {
        "set/alias": "set/real",
        "set/more": "disk",
        "disk/back": "set",
        "set/up": ".",
        "set/real/self": "set/real",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list_images(tmp_path / "set") == [tmp_path / "set/more/b.jpg", tmp_path / "set/real/a.jpg"]
    assert resolve(tmp_path / "set/**/*.jpg") == [list_images(tmp_path / "set")]


def test_the_content_decides_the_format(tmp_path):
    (tmp_path / "a.jpg").write_bytes(cv2.imencode(".png", UPRIGHT)[1])
    assert np.array_equal(read_image(tmp_path / "a.jpg"), UPRIGHT)
    postscript = io.BytesIO()
    as_pillow(UPRIGHT).save(postscript, "EPS")
    with pytest.raises(EdgeAttnError, match="unsupported format"):
        decode_image(postscript.getvalue(), "a.jpg")


@given(st.sampled_from([".jpg", ".png", ".bmp"]), st.integers(0, 700), st.binary(max_size=4))
def test_damage_gives_a_picture_or_our_error(suffix, at, junk):
    content = cv2.imencode(suffix, UPRIGHT[:24, :24])[1].tobytes()
    with suppress(EdgeAttnError):
        assert decode_image(content[:at] + junk + content[at + 2 :], "damaged").shape[2] == 3


def test_a_messy_folder(detect, tmp_path):
    good = ["photos/A.JPG", "photos/sub/b.png", "photos/фото 猫.jpg"]
    for name in good:
        write_image(name)
    for name in "Thumbs.db", "._A.JPG", "notes.txt", "broken.jpg", "jpg":
        (tmp_path / "photos" / name).write_bytes(b"junk")
    assert len(list_images("photos")) == 4
    code, text = detect("photos", "--json", "out.jsonl", "--save", "out")
    assert code == 1 and "broken.jpg" in text and "1 file could not" in text and "frames/s" in text
    assert [line["source"] for line in read_lines("out.jsonl")] == good
    assert len(list_images("out")) == 3


def test_real_odd_images(detect, data):
    folder = data / "odd-images"
    assert detect(folder, "--json", "out.jsonl").code == 0
    assert len(read_lines("out.jsonl")) == len([*folder.glob("*/*.jpg"), *folder.glob("*/*.png")])
    for path in folder.glob("exif/*.jpg"):
        upright = read_image(path.with_stem(path.stem[:-1] + "1"))
        assert cv2.absdiff(read_image(path), upright).mean() < 4  # Each shows its own number.

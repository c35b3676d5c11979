"""Decoding and resizing give Pillow's very pixels."""

import io
import random
import subprocess

import pytest
from harness import BINARY
from pictures import exif, picture, png_file, saved
from PIL import Image, ImageChops, ImageOps

FILTERS = {"bicubic": Image.Resampling.BICUBIC, "lanczos": Image.Resampling.LANCZOS}
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
SIZE = (75, 43)


def run(file, *steps):
    return subprocess.run([BINARY.parent / "tests/dump_pixels", *map(str, steps)], input=file, capture_output=True)


def ours(file, *steps):
    result = run(file, *steps)
    assert result.returncode == 0, result.stderr
    return Image.open(io.BytesIO(result.stdout))


def on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def pillows(file):
    return on_white(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def assert_same(image, expected):
    assert image.size == expected.size
    assert ImageChops.difference(image, expected).getbbox() is None


def random_png(depth, colour, channels, *, size=SIZE, interlaced=False, chunks=()):
    """Random bytes under random filters."""
    chance = random.Random(depth + colour)
    rows = b""
    for left, top, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        row_bytes = (len(range(left, size[0], across)) * channels * depth + 7) // 8
        rows += b"".join(bytes([chance.randrange(5)]) + chance.randbytes(row_bytes) for _ in range(top, size[1], down))
    return png_file(size, depth, colour, rows, interlaced=interlaced, chunks=chunks)


def files():
    rgb, rgba = picture(1, SIZE), picture(2, SIZE, "RGBA")
    film = {"save_all": True, "append_images": [picture(3, SIZE)]}
    palette = [(b"PLTE", random.Random(0).randbytes(768)), (b"tRNS", bytes(range(0, 250, 2)))]
    yield from {
        "png-rgb": random_png(8, 2, 3),
        "png-rgba": random_png(8, 6, 4),
        "png-rgb-16": random_png(16, 2, 3),
        "png-rgba-16": random_png(16, 6, 4),
        "png-grey-alpha": random_png(8, 4, 2),
        **{f"png-grey-{depth}": random_png(depth, 0, 1) for depth in (1, 2, 4, 8)},
        "png-palette": random_png(8, 3, 1, chunks=palette),
        "png-palette-4": saved(rgb.quantize(16), bits=4),
        "png-interlaced": random_png(8, 6, 4, interlaced=True),
        "png-colour-key": saved(rgb, transparency=rgb.getpixel((5, 5))),
        "png-animated": saved(rgb, **film),
        "png-with-a-tail": saved(rgb) + b"more",
        "jpeg": saved(rgb, "JPEG"),
        "jpeg-444": saved(rgb, "JPEG", subsampling=0, restart_marker_blocks=2),
        "jpeg-progressive": saved(rgb, "JPEG", progressive=True),
        "jpeg-grey": saved(rgb.convert("L"), "JPEG"),
        "jpeg-cmyk": saved(picture(4, SIZE, "CMYK"), "JPEG"),
        "jpeg-of-two": saved(rgb, "MPO", **film),
        "jpeg-stray-bytes": saved(rgb, "JPEG").replace(b"\xff\xc0", b"\0\0\xff\xff\xc0", 1),
        "webp": saved(rgb, "WEBP"),
        "webp-alpha": saved(rgba, "WEBP"),
        "webp-lossless": saved(rgba, "WEBP", lossless=True),
        "webp-animated": saved(rgb, "WEBP", **film),
        "webp-animated-inset": saved(ImageOps.expand(rgba, 6, (0, 0, 0, 0)).crop((0, 0, *SIZE)), "WEBP", **film),
        "gif": saved(rgb, "GIF", interlace=False),
        "gif-interlaced": saved(rgb, "GIF", interlace=True),
        "gif-transparent": saved(rgb.quantize(8), "GIF", transparency=3),
        "gif-animated": saved(rgb, "GIF", comment="two frames", **film),
        "gif-unended": saved(rgb, "GIF")[:-1],
        **{f"jpeg-turned-{turn}": saved(rgb, "JPEG", exif=exif(turn)) for turn in range(10)},
        "png-turned": saved(rgb, exif=exif(6)),
        "webp-turned": saved(rgb, "WEBP", exif=exif(8)),
    }.items()


@pytest.mark.parametrize("file", [pytest.param(file, id=name) for name, file in files()])
def test_each_kind_of_file_is_decoded_and_is_refused_when_cut(file):
    assert_same(ours(file), pillows(file))
    assert b"cut short" in run(file[: len(file) // 3]).stderr


@pytest.mark.parametrize(("colour", "channels"), [(2, 3), (6, 4)])
def test_a_screenshot_is_decoded_in_bands(colour, channels):
    file = random_png(8, colour, channels, size=(1001, 603))
    assert_same(ours(file), pillows(file))


def test_grey_of_16_bits_keeps_its_tones():
    """Pillow would clip them to 255, which leaves nearly all white."""
    grey = picture(5, SIZE, "L")
    deep = grey.convert("I").point(lambda value: value * 257).convert("I;16")
    assert_same(ours(saved(deep)), grey.convert("RGB"))


def test_exif_in_either_byte_order():
    little = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0"
    image = picture(6, SIZE)
    assert_same(ours(saved(image, "JPEG", exif=little)), ours(saved(image, "JPEG", exif=exif(6))))


@pytest.mark.parametrize("name", FILTERS)
def test_resizing(name):
    chance = random.Random(name)
    cases = [((1, 1), (64, 64)), ((300, 200), (1, 1)), ((3, 700), (32, 96)), ((700, 3), (96, 32))]
    cases += [((1920, 1080), (1920, 1088)), ((1920, 1080), (1056, 576)), ((40, 40), (40, 40))]
    cases += [((90, 90), (80, height)) for height in (69, 70, 71)]  # where the order of the passes changes
    cases += [tuple((chance.randint(1, 300), chance.randint(1, 300)) for _ in "ab") for _ in range(40)]
    for size, wanted in cases:
        image = Image.frombytes("RGB", size, chance.randbytes(size[0] * size[1] * 3))
        assert_same(ours(saved(image, compress_level=0), *wanted, name), image.resize(wanted, FILTERS[name]))
    image = picture(7, SIZE)
    twice = image.resize((200, 30), FILTERS[name]).resize((64, 64), FILTERS[name])
    assert_same(ours(saved(image), 200, 30, name, 64, 64, name), twice)

"""Makes image files and PDFs, and puts them into each API's parts."""

import base64
import io
import random
import struct
import zlib

from PIL import Image


def picture(seed=0, size=(96, 64), mode="RGB"):
    """Smooth colours, which every format keeps well and which give each PNG filter something to predict."""
    coarse = (size[0] // 8 + 2, size[1] // 8 + 2)
    pixels = random.Random(seed).randbytes(coarse[0] * coarse[1] * len(mode))
    return Image.frombytes(mode, coarse, pixels).resize(size, Image.Resampling.BILINEAR)


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x10F] = "a maker, whose tag comes first"
    tags[0x112] = orientation
    return tags


def png_file(size, depth, colour, rows, *, interlaced=False, chunks=()):
    """For the kinds that Pillow does not write. `rows` is the inflated data, with each row's filter."""
    header = struct.pack(">IIBBBBB", *size, depth, colour, 0, 0, interlaced)
    parts = [(b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows, 1)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in parts
    )


def encoded(file):
    return base64.b64encode(file).decode()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{encoded(file)}"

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


def pdf_file(pages, rotation=0):
    """Letter pages, each with a line of text."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for text in pages:
        content = f"BT /F 24 Tf 72 700 Td ({text}) Tj ET"
        page = f"/Parent 2 0 R/MediaBox[0 0 612 792]/Rotate {rotation}/Resources{font}/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page{page}>>", f"<</Length {len(content)}>>\nstream\n{content}\nendstream"]
    file, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    return (
        f"{file}xref\n0 {size}\n{table}trailer\n<</Size {size}/Root 1 0 R>>\nstartxref\n{len(file)}\n%%EOF\n".encode()
    )


def text_part(text):
    return {"type": "text", "text": text}


def chat_image(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def responses_image(file):
    return {"type": "input_image", "image_url": data_url(file), "detail": "high"}


def messages_image(file, kind="image", media_type="image/png"):
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": encoded(file)}}

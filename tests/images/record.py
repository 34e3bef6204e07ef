"""Writes the small pictures in files/, and what Pillow makes of them in pillow.safetensors. Needs Pillow and NumPy."""

import io
import json
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

HERE = Path(__file__).resolve().parent
HEIGHT, WIDTH = 9, 11
GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
# The first row and column of each pass of an interlaced PNG, and its steps.
PASSES = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
random = np.random.default_rng(0)


def chunk(name: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(kind: int, bits: int, interlaced: bool = False, transparent: bool = False, last: bytes = b"") -> bytes:
    """Random pixels. Pillow itself writes only some of these kinds."""
    channels = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}[kind]
    values = random.integers(2**bits, size=(HEIGHT, WIDTH, channels))
    rows = [row for y, x, dy, dx in (PASSES if interlaced else [(0, 0, 1, 1)]) for row in values[y::dy, x::dx]]
    packed = b"".join(b"\0" + np.packbits(row[..., None] >> np.arange(bits)[::-1] & 1).tobytes() for row in rows)
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, bits, kind, 0, 0, interlaced))
    if kind == PALETTE:
        head += chunk(b"PLTE", random.bytes(3 * 2**bits))
    if transparent:
        head += chunk(b"tRNS", random.bytes(2**bits - 1) if kind == PALETTE else values[0, 0].astype(">u2").tobytes())
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(packed)) + last + chunk(b"IEND", b"")


def jpeg(mode: str, **options: Any) -> bytes:
    file = io.BytesIO()
    picture = Image.frombytes(mode, (WIDTH, HEIGHT), random.bytes(HEIGHT * WIDTH * len(mode)))
    picture.save(file, "JPEG", optimize=True, **options)
    return file.getvalue()


def exif(orientation: int, order: str) -> bytes:
    """A table with the image's width and then its orientation."""
    table = struct.pack(order + "HIHHHIIHHIHHI", 42, 8, 2, 0x100, 4, 1, WIDTH, 0x112, 3, 1, orientation, 0, 0)
    return (b"II" if order == "<" else b"MM") + table


def planes(picture: Image.Image) -> NDArray[np.uint8]:
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def decoded(data: bytes) -> dict[str, NDArray[np.uint8]]:
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if picture.mode == "I;16":  # convert() would clip it
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    grey = data.startswith(b"\x89PNG") and data[25] in (GREY, GREY_ALPHA) or picture.mode == "L"
    stored = picture.convert(("L" if grey else "RGB") + "A" * picture.has_transparency_data)
    return {"stored": planes(stored), "rgb": planes(stored.convert("RGB")), "gray": planes(stored.convert("L"))}


def variants() -> dict[str, bytes]:
    files = {f"grey{bits}.png": png(GREY, bits) for bits in (1, 2, 4, 16)}
    files |= {f"turned{n}.jpg": jpeg("RGB", exif=b"Exif\0\0" + exif(n, "<>"[n % 2])) for n in range(1, 9)}
    return files | {
        "grey_transparent.png": png(GREY, 8, transparent=True),
        "grey_alpha.png": png(GREY_ALPHA, 8),
        "palette2_interlaced.png": png(PALETTE, 2, interlaced=True),
        "palette4_transparent.png": png(PALETTE, 4, transparent=True),
        "rgb.png": png(RGB, 8),
        "rgb_transparent.png": png(RGB, 8, transparent=True),
        "rgba16_interlaced.png": png(RGBA, 16, interlaced=True),
        "turned7.png": png(RGBA, 8, last=chunk(b"eXIf", exif(7, ">"))),
        "grey.jpg": jpeg("L"),
        "rgb.jpg": jpeg("RGB", subsampling="4:2:2"),
        "progressive.jpg": jpeg("RGB", progressive=True),
        "restarts.jpg": jpeg("RGB", subsampling="4:4:4", restart_marker_blocks=1),
        "cmyk.jpg": jpeg("CMYK", subsampling="4:2:0"),
        "ycck.jpg": jpeg("CMYK").replace(b"Adobe\0d\0\0\0\0\0", b"Adobe\0d\0\0\0\0\2"),
    }


def main() -> None:
    (HERE / "files").mkdir(exist_ok=True)
    arrays: dict[str, NDArray[np.uint8]] = {}
    for name, data in variants().items():
        (HERE / "files" / name).write_bytes(data)
        arrays |= {f"{channels}/{name}": array for channels, array in decoded(data).items()}
    for height, width in [(3, 4), (1, 1), (20, 5), (9, 23)]:
        resized = Image.open(HERE / "files/rgb.png").resize((width, height), Image.Resampling.BILINEAR)
        arrays[f"resized/{height}x{width}"] = planes(resized)
    header, body = {}, b""
    for name, array in arrays.items():
        header[name] = {"dtype": "U8", "shape": array.shape, "data_offsets": [len(body), len(body) + array.size]}
        body += array.tobytes()
    text = json.dumps(header, separators=(",", ":")).encode()
    (HERE / "pillow.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)


if __name__ == "__main__":
    main()

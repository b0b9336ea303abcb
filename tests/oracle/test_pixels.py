"""Decoding and resizing against Pillow, byte for byte, through tests/drivers/image.c."""

import io
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

ORIENTATION = 0x112


@pytest.fixture
def run(build):
    def run(file, *arguments):
        command = [build / "tests/image", *map(str, arguments)]
        return subprocess.run(command, input=file, capture_output=True, check=False)

    return run


def picture(mode="RGB", width=75, height=45):
    """Noise on a gradient, with black and white, so that filters overshoot."""
    random = np.random.default_rng(width)
    ramp = np.linspace(-100, 355, width)[None, :, None]
    rgba = (ramp + random.normal(0, 70, (height, width, 4))).clip(0, 255).astype(np.uint8)
    if mode in ("RGBA", "CMYK"):
        return Image.frombytes(mode, (width, height), rgba.tobytes())
    image = Image.fromarray(rgba)
    return (image if mode == "LA" else image.convert("RGB")).convert(mode)


def claiming(file, side):
    """A progressive JPEG or a lossless WebP, whose header gives another size."""
    if file.startswith(b"RIFF"):
        at, size = file.index(b"VP8L") + 9, struct.pack("<I", (side - 1) * (1 + (1 << 14)))
    else:
        at, size = file.index(b"\xff\xc2") + 5, struct.pack(">HH", side, side)
    return file[:at] + size + file[at + 4 :]


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def ppm(image):
    return b"P6 %d %d 255\n" % image.size + image.tobytes()


def shown(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":  # convert() would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(width, height, depth, colour, rows, interlaced=0, last=b""):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + pixels + last + chunk(b"IEND", b"")


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x10F], tags[ORIENTATION] = "A maker", orientation
    return tags.tobytes()


def files():
    rgb = picture()
    for mode in ("RGB", "L", "CMYK"):
        for progressive in (False, True):
            yield saved(picture(mode), "JPEG", progressive=progressive)
    for options in ({"subsampling": 0}, {"subsampling": 1}, {"keep_rgb": True}):
        yield saved(rgb, "JPEG", **options)
    jpeg = saved(rgb, "JPEG")
    yield jpeg.replace(b"\xff\xdb", b"stray\xff\xff\xdb", 1) + b"a phone's trailer"
    yield saved(rgb, "MPO", save_all=True, append_images=[picture(width=20)])

    for mode in ("RGB", "RGBA", "L", "LA", "P", "1"):
        yield saved(picture(mode), "PNG")
    yield saved(rgb.quantize(4), "PNG", bits=2, transparency=bytes([0, 90, 200]))
    yield saved(rgb, "PNG", transparency=(0, 0, 0))
    yield saved(picture("L"), "PNG", transparency=0)
    for colour, channels in ((0, 1), (4, 2), (2, 3), (6, 4)):
        deep = np.random.default_rng(0).integers(1 << 16, size=(9, 11 * channels)).astype(">u2")
        yield png(11, 9, 16, colour, deep)
    every_alpha = np.dstack([*[np.mgrid[:256, :256][0]] * 3, np.mgrid[:256, :256][1]])
    yield png(256, 256, 8, 6, every_alpha.astype(np.uint8))
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    passes = [np.asarray(rgb)[y::dy, x::dx] for y, x, dy, dx in [*adam7, (1, 0, 2, 1)]]
    yield png(*rgb.size, 8, 2, [row for rows in passes for row in rows], interlaced=1)
    yield png(*rgb.size, 8, 2, np.asarray(rgb), last=chunk(b"eXIf", exif(6)[6:]))

    for mode in ("RGB", "RGBA"):
        for lossless in (False, True):
            yield saved(picture(mode), "WEBP", lossless=lossless)
    for format in ("PNG", "WEBP"):
        yield saved(rgb, format, save_all=True, append_images=[ImageOps.mirror(rgb)])

    for orientation in range(10):
        yield saved(rgb, "JPEG", exif=exif(orientation, "<>"[orientation % 2]))
    for format in ("PNG", "WEBP"):
        yield saved(rgb, format, exif=exif(8))
    for format in ("JPEG", "WEBP"):
        yield saved(rgb, format, xmp=b'<rdf:Description tiff:Orientation="6"/>')


def test_files_come_out_as_pillow_shows_them(run):
    for number, file in enumerate(files()):
        done = run(file)
        assert done.stdout == ppm(shown(file)), (number, file[:16], done.stderr)


@pytest.mark.parametrize("size", [(75, 45), (1, 1), (1000, 3), (3, 1000), (640, 480)])
def test_resizing_gives_pillows_bytes(run, size):
    image = picture("RGB", *size)
    targets = [size, (size[0], 17), (32, size[1]), (1, 1), (64, 64), (301, 97), (70, 35), (70, 34)]
    for method in (Image.LANCZOS, Image.BILINEAR, Image.BICUBIC):
        arguments = [number for target in targets for number in (*target, int(method))]
        expected = b"".join(ppm(image.resize(target, method)) for target in targets)
        assert run(saved(image, "PNG", compress_level=0), *arguments).stdout == expected, method


def test_bad_files_are_refused_with_the_cause(run):
    jpeg, whole_png, webp = (saved(picture(), format) for format in ("JPEG", "PNG", "WEBP"))
    progressive = saved(picture(), "JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    for file, cause in [
        (b"", "is empty"),
        (b"hello", "no JPEG, PNG or WebP"),
        (saved(picture(), "GIF"), "GIF is not supported"),
        (jpeg[:30], "header is damaged"),
        (jpeg[:-200], "ends early"),
        (whole_png[:-200], "ends early"),
        (whole_png[:100] + b"damage" + whole_png[106:], "IDAT|bad adaptive filter"),
        (webp[:-200], "cut short"),
        (progressive[:-2] + last_scan * 100 + progressive[-2:], "too many progressive scans"),
        (claiming(saved(picture(), "JPEG", progressive=True, subsampling=0), 7000), "much memory"),
        (claiming(saved(picture(), "WEBP", lossless=True), 6000), "much memory"),
        (png(10_000, 10_000, 1, 0, []), "10000 x 10000 pixels"),
        (png(40_000, 1, 1, 0, []), "along a side"),
    ]:
        done = run(file)
        assert done.returncode == 1
        assert any(words in done.stderr.decode() for words in cause.split("|")), done.stderr

"""What a payload can be."""

from typing import NamedTuple

MAX_PAYLOAD_BYTES = 128 << 20
MAX_IMAGE_SIDE = 16384


class PixelFormat(NamedTuple):
    """An uncompressed picture: `components` numbers of type `dtype` for each pixel of a row."""

    dtype: str
    components: int
    # Rows stored for each row of the picture: NV12 keeps its chroma in half as many again.
    rows: float = 1
    # Numbers stored for each pixel of a row: RAW10 keeps four pixels in five bytes.
    columns: float = 1


class Mosaic(NamedTuple):
    """A Bayer picture: the colours of its top left 2x2 pixels, and the bits stored for each."""

    order: str
    bits: int


BAYER_ORDERS = ("rggb", "bggr", "grbg", "gbrg")
# ROS's names, and with a `p` RAW10 and RAW12 packed as in MIPI CSI-2.
_BAYER_STORAGE = {
    8: ("8", PixelFormat("uint8", 1)),
    10: ("10p", PixelFormat("uint8", 1, columns=1.25)),
    12: ("12p", PixelFormat("uint8", 1, columns=1.5)),
    16: ("16", PixelFormat("uint16", 1)),
}
BAYER = {
    f"bayer_{order}{suffix}": Mosaic(order, bits)
    for order in BAYER_ORDERS
    for bits, (suffix, _) in _BAYER_STORAGE.items()
}

PIXEL_FORMATS = {
    "bgr8": PixelFormat("uint8", 3),
    "rgb8": PixelFormat("uint8", 3),
    "bgra8": PixelFormat("uint8", 4),
    "nv12": PixelFormat("uint8", 1, rows=1.5),
    "mono8": PixelFormat("uint8", 1),
    "mono16": PixelFormat("uint16", 1),
    "mono32f": PixelFormat("float32", 1),
    **{name: _BAYER_STORAGE[mosaic.bits][1] for name, mosaic in BAYER.items()},
}
VIDEO = ("h264", "hevc")
STILLS = ("jpeg", "png", "exr")
PICTURES = (*PIXEL_FORMATS, *VIDEO, *STILLS, "zstd")
ENCODINGS = (*PICTURES, "tensor", "struct", "protobuf", "json", "cdr", "ros1", "raw")

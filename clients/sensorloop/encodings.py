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


PIXEL_FORMATS = {
    "bgr8": PixelFormat("uint8", 3),
    "rgb8": PixelFormat("uint8", 3),
    "bgra8": PixelFormat("uint8", 4),
    "nv12": PixelFormat("uint8", 1, rows=1.5),
    "mono8": PixelFormat("uint8", 1),
    "mono16": PixelFormat("uint16", 1),
    "mono32f": PixelFormat("float32", 1),
}
VIDEO = ("h264", "hevc")
STILLS = ("jpeg", "png", "exr")
PICTURES = (*PIXEL_FORMATS, *VIDEO, *STILLS, "zstd")
ENCODINGS = (*PICTURES, "struct", "protobuf", "json", "cdr", "ros1", "raw")

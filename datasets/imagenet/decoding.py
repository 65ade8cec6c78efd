"""From an image file's bytes to RGB pixels. Pillow defines them; libjpeg-turbo is a short cut."""

import ctypes
import ctypes.util
import functools
import importlib.util
import io
import threading
import weakref

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from algoray.datasets.imagenet.geometry import Box

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP")
# Constants of TurboJPEG 3.
_DECOMPRESS, _RGB = 1, 0
_SUBSAMPLING, _WIDTH = 4, 5
# By subsampling, the width of the blocks at whose left edge a region must begin.
_BLOCK_WIDTHS = {0: 8, 1: 16, 2: 16, 3: 8, 4: 8, 5: 32}
# Colour is interpolated between neighbours, so a region's outermost columns are not the image's.
_MARGIN = 8


def decode(data: bytes) -> NDArray[np.uint8]:
    """Return the whole image, told by its content, with no regard to EXIF rotation."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def decode_box(data: bytes, box: Box) -> NDArray[np.uint8]:
    """Return exactly `box.of(decode(data))`, decoding little more than the box where possible."""
    if turbojpeg():
        if (pixels := _decoders.own.decode(data, box)) is not None:
            return pixels
        del _decoders.own  # A handle that has failed may keep some of that file's state.
    return box.of(decode(data))


class _Region(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("left", "top", "width", "height"))


@functools.cache
def turbojpeg() -> ctypes.CDLL | None:
    """Return the TurboJPEG 3 library: the one in the `turbojpeg` wheel, else the system's."""
    # No Python binding offers the cropped decoding, so the wheel serves only for its library.
    wheel = importlib.util.find_spec("turbojpeg")
    library = _load(wheel.origin if wheel else None) or _load(ctypes.util.find_library("turbojpeg"))
    if library:
        handle, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        library.tj3Init.restype = handle
        library.tj3Destroy.argtypes = [handle]
        library.tj3Get.argtypes = [handle, number]
        library.tj3SetCroppingRegion.argtypes = [handle, _Region]
        library.tj3DecompressHeader.argtypes = [handle, ctypes.c_char_p, size]
        library.tj3Decompress8.argtypes = [handle, ctypes.c_char_p, size, handle, number, number]
    return library


def _load(path: str | None) -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(path) if path else None
    except OSError:
        return None
    return library if hasattr(library, "tj3SetCroppingRegion") else None


class _Decoder:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._handle = library.tj3Init(_DECOMPRESS)
        weakref.finalize(self, library.tj3Destroy, self._handle)

    def decode(self, data: bytes, box: Box) -> NDArray[np.uint8] | None:
        """Return the box, or None for what is left to Pillow: PNG, CMYK, any warning."""
        library, handle = self._library, self._handle
        if library.tj3DecompressHeader(handle, data, len(data)):
            return None
        if not (block := _BLOCK_WIDTHS.get(library.tj3Get(handle, _SUBSAMPLING))):
            return None
        left = max(box.left - _MARGIN, 0) // block * block
        width = min(box.left + box.width + _MARGIN, library.tj3Get(handle, _WIDTH)) - left
        pixels = np.empty((box.height, width, 3), np.uint8)
        if library.tj3SetCroppingRegion(
            handle, _Region(left, box.top, width, box.height)
        ) or library.tj3Decompress8(handle, data, len(data), pixels.ctypes.data, 3 * width, _RGB):
            return None
        return pixels[:, box.left - left : box.left - left + box.width]


class _Decoders(threading.local):
    """A handle serves one thread."""

    @functools.cached_property
    def own(self) -> _Decoder:
        library = turbojpeg()
        assert library is not None
        return _Decoder(library)


_decoders = _Decoders()

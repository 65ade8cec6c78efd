"""TensorBoard's event files.

The libraries that write them import PyTorch or TensorFlow, which takes seconds of every start.
"""

import struct
import time

import google_crc32c

from algoray.runner.records.histograms import Histogram


def masked_crc(data: bytes) -> bytes:
    """Return a checksum as TFRecord files store it."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    encoded, number = bytearray(), number % 2**64
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _record(step: int, what: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + what
    length = struct.pack("<Q", len(event))
    return length + masked_crc(length) + event + masked_crc(event)


def opening() -> bytes:
    return _record(0, _field(3, b"brain.Event:2"))


def restart(step: int) -> bytes:
    """Return the record that hides all earlier records from this step on."""
    return _record(step, _field(7, b"\x08\x01"))


def scalar(step: int, name: str, value: float) -> bytes:
    fitting = value if not abs(value) > 3.4e38 else value * float("inf")
    entry = _field(1, name.encode(errors="replace")) + b"\x15" + struct.pack("<f", fitting)
    return _record(step, _field(5, _field(1, entry)))


def histogram(step: int, name: str, found: Histogram) -> bytes:
    def doubles(numbers: list[float]) -> bytes:
        return struct.pack(f"<{len(numbers)}d", *numbers)

    # The first bucket reaches down to minus infinity, so an empty one marks the lower edge.
    content = b"\x09" + doubles(found.edges[:1]) + b"\x11" + doubles(found.edges[-1:])
    content += b"\x19" + doubles([sum(found.counts)])
    content += _field(6, doubles(found.edges)) + _field(7, doubles([0, *found.counts]))
    entry = _field(1, name.encode(errors="replace")) + _field(5, content)
    return _record(step, _field(5, _field(1, entry)))

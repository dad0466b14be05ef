"""Label Studio's encoding of a painted mask: runs over the bytes of an RGBA canvas, row by row, as a stream of bits.

The header has the count of values (32 bits), the width of a value (5 bits), and four widths for a run's length (4 bits
each). A run has a flag for whether one value repeats, the choice of width (2 bits), the length, and the values.
Widths and lengths are stored less one.
"""

import io
from typing import Any

import numpy as np

_LENGTH_BITS = (3, 4, 8, 16)


def encode(mask: np.ndarray) -> list[int]:
    pixels = mask.astype(bool).ravel()
    starts = np.r_[0, np.flatnonzero(pixels[1:] != pixels[:-1]) + 1]
    bits = [f"{4 * len(pixels):032b}{8 - 1:05b}", *(f"{width - 1:04b}" for width in _LENGTH_BITS)]
    longest = 2 ** _LENGTH_BITS[-1]
    for value, run in zip(pixels[starts].tolist(), np.diff(starts, append=len(pixels)).tolist(), strict=True):
        for done in range(0, 4 * run, longest):
            length = min(4 * run - done, longest)
            choice = next(index for index, width in enumerate(_LENGTH_BITS) if length <= 2**width)
            bits.append(f"1{choice:02b}{length - 1:0{_LENGTH_BITS[choice]}b}{255 * value:08b}")
    return np.packbits(np.frombuffer("".join(bits).encode(), np.uint8) - ord("0")).tolist()


def decode(data: Any, size: tuple[int, int]) -> np.ndarray:
    """Booleans, (H, W). Raises ValueError."""
    if not isinstance(data, list) or not all(type(byte) is int and 0 <= byte < 256 for byte in data):
        raise ValueError("its rle is not a list of bytes")
    stream = io.BytesIO((np.unpackbits(np.array(data, np.uint8)) + ord("0")).tobytes())

    def take(width: int) -> int:
        if len(bits := stream.read(width)) < width:
            raise ValueError("its rle is cut off")
        return int(bits, 2)

    total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1] or value_bits > 8:
        raise ValueError(f"its rle is not a canvas of {size[1]} x {size[0]} pixels")
    canvas = bytearray()
    while len(canvas) < total:
        repeats, length = take(1), take(length_bits[take(2)]) + 1
        canvas += bytes([take(value_bits)]) * length if repeats else bytes(take(value_bits) for _ in range(length))
    opacity = np.frombuffer(canvas, np.uint8, total)[3::4].reshape(size)
    return opacity > opacity.max() // 2  # a stroke's edge fades out

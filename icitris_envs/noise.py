"""SplitMix64 random streams with one integer of state each, so a batch is sampled in one call."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from icitris_envs.jit import kernel

Streams = NDArray[np.uint64]
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_TABLE_BITS = 12


@kernel
def _mix_bits(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def _sample_uniform(streams: Streams, row: int) -> float:
    streams[row] += _INCREMENT
    return float(_mix_bits(streams[row]) >> np.uint64(11)) * 2.0**-53


@kernel
def draw_noise(streams: Streams, uniform_count: int, normal_count: int) -> NDArray[np.float64]:
    """Advance N streams. Each returned row has samples of U[0, 1), then of N(0, 1)."""
    column_count = uniform_count + normal_count
    noise = np.empty((len(streams), column_count))
    for row in range(len(streams)):
        for column in range(uniform_count):
            noise[row, column] = _sample_uniform(streams, row)
        for column in range(uniform_count, column_count, 2):
            radius = np.sqrt(-2 * np.log(1 - _sample_uniform(streams, row)))
            angle = 2 * np.pi * _sample_uniform(streams, row)
            noise[row, column] = radius * np.cos(angle)
            if column + 1 < column_count:
                noise[row, column + 1] = radius * np.sin(angle)
    return noise


@kernel
def derive_streams(words: NDArray[np.unsignedinteger]) -> Streams:
    """Return a new stream for each row of `words`, by hashing the row."""
    streams = np.zeros(len(words), np.uint64)
    for row in range(len(words)):
        for word in words[row]:
            streams[row] = _mix_bits((streams[row] + _INCREMENT) ^ np.uint64(word))
    return streams


def build_pixel_noise_table(std: float) -> NDArray[np.int16]:
    """Return rounded quantiles of N(0, `std`²). A table lookup is much faster than sampling."""
    size, gaussian = 2**_TABLE_BITS, NormalDist(0, std)
    return np.array([round(gaussian.inv_cdf((i + 0.5) / size)) for i in range(size)], np.int16)


@kernel
def add_pixel_noise(pixels: NDArray[np.uint8], streams: Streams, table: NDArray[np.int16]) -> None:
    """Add noise from `table` to (N, P) `pixels` in place, without advancing `streams`."""
    for row in range(len(pixels)):
        stream, bits = streams[row], np.uint64(0)
        for index in range(pixels.shape[1]):
            if index % 4 == 0:
                stream += _INCREMENT
                bits = _mix_bits(stream)
            value = pixels[row, index] + table[bits & np.uint64(2**_TABLE_BITS - 1)]
            pixels[row, index] = min(max(value, 0), 255)
            bits >>= np.uint64(16)

"""GGUF's weight types, and random blocks of each, for synth_gguf.py."""

import enum
import functools

import gguf
import numpy as np
from numpy.typing import NDArray

POOL_BYTES = 30_000_001
random = np.random.default_rng(0)


class Type(enum.IntEnum):
    """Those that Hearth reads, widest first. The gguf package lacks Q2_0."""

    F32 = 0
    F16 = 1
    BF16 = 30
    Q8_0 = 8
    Q6_K = 14
    Q5_1 = 7
    Q5_0 = 6
    Q5_K = 13
    Q4_1 = 3
    Q4_0 = 2
    Q4_K = 12
    IQ4_NL = 20
    NVFP4 = 40
    MXFP4 = 39
    IQ4_XS = 23
    Q3_K = 11
    IQ3_S = 21
    IQ3_XXS = 18
    Q2_K = 10
    IQ2_S = 22
    IQ2_XS = 17
    Q2_0 = 42
    IQ2_XXS = 16
    IQ1_M = 29
    IQ1_S = 19

    @property
    def block(self) -> tuple[int, int]:
        """Its weights and its bytes."""
        return (64, 18) if self is Type.Q2_0 else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(self)]


def half(value: float) -> NDArray[np.uint8]:
    return np.array([value], np.float16).view(np.uint8)


def set_scales(kind: Type, pool: NDArray[np.uint8], scale: float) -> None:
    """Also sets offsets and subscales, where those decide whether the weights' mean is 0."""
    match kind:
        case Type.Q4_1 | Type.Q5_1:
            pool[:, :2], pool[:, 2:4] = half(scale), half(scale * (-7.5 if kind is Type.Q4_1 else -15.5))
        case Type.Q4_K | Type.Q5_K:
            pool[:, :2], pool[:, 2:4] = half(scale), half(scale * (7.5 if kind is Type.Q4_K else 15.5))
            pool[:, 4:12], pool[:, 12:16] = 8, 0x88
        case Type.Q2_K:
            pool[:, :16], pool[:, 80:82], pool[:, 82:] = 0x88, half(scale), half(1.5 * scale)
        case Type.Q6_K:
            pool[:, 192:208], pool[:, 208:] = np.where(pool[:, 192:208] % 2, 4, 252), half(scale)
        case Type.Q3_K:
            pool[:, 108:] = half(scale)
        case Type.IQ1_M:
            nibbles = int(half(scale).view(np.uint16)[0]) >> np.arange(0, 16, 4) & 15
            pool[:, 49::2] = pool[:, 49::2] & 15 | nibbles << 4
        case Type.MXFP4:
            pool[:, 0] = 127 + round(np.log2(scale))
        case Type.NVFP4:
            pool[:, :4] = max(1, (int(half(scale / 256).view(np.uint16)[0]) + 64) >> 7)
        case _:
            pool[:, :2] = half(scale)
            pool[::2, 1] |= 0x80


@functools.cache
def blocks(kind: Type, deviation: float) -> NDArray[np.uint8]:
    """A pool of valid blocks whose weights have mean 0 and about the given deviation."""
    weights, size = kind.block
    if weights == 1:
        values = random.standard_normal((POOL_BYTES // size, 1), np.float32) * np.float32(deviation)
        return np.asarray(gguf.quantize(values.T, gguf.GGMLQuantizationType(kind))).view(np.uint8).reshape(-1, size)
    pool = random.integers(0, 256, (POOL_BYTES // size, size), np.uint8)
    if kind is Type.Q8_0:
        pool[pool == 128] = 0
    sample = pool[:256].copy()
    set_scales(kind, sample, 1)
    spread = 1.5**0.5 if kind is Type.Q2_0 else float(gguf.dequantize(sample, gguf.GGMLQuantizationType(kind)).std())
    set_scales(kind, pool, deviation / spread)
    return pool

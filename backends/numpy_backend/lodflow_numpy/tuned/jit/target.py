"""The vector registers of the processor that Numba compiles for."""

from __future__ import annotations

import platform

from llvmlite import binding
from numba.core import codegen, config

_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
DESCRIPTION = f"{config.CPU_NAME or binding.get_host_cpu_name()} {_FEATURES}"

VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
# Without AVX-512 a masked load or store is slow, and worth a branch to avoid.
MASKS_ARE_FREE = VECTOR_BYTES == 64
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
_HAS_32_REGISTERS = VECTOR_BYTES == 64 or _IS_ARM
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or _IS_ARM

# A product's tile of sums must fit the registers, beside one row of its right operand.
TILE_ROWS = 6
TILE_VECTORS = 4 if _HAS_32_REGISTERS else 2
PANEL_BYTES = TILE_VECTORS * VECTOR_BYTES
BLOCK_DEPTH = 256  # a product sums this many terms in turn, and then adds up those sums


def _byte_product() -> tuple[str, int]:
    """The best instruction for products of bytes, and the bytes in its vectors."""
    if "+avx512bw" in _FEATURES:
        return "vpdpbusd" if "+avx512vnni" in _FEATURES else "vpmaddubsw", 64
    if "+avx2" in _FEATURES:
        return "vpdpbusd" if "+avxvnni" in _FEATURES else "vpmaddubsw", 32
    return "sdot" if "+dotprod" in _FEATURES else "portable", 16


BYTE_PRODUCT, BYTE_VECTOR = _byte_product()

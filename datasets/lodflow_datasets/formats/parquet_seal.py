"""A checksum over a whole Parquet file. Parquet's own leave out page headers and the footer."""

from __future__ import annotations

import mmap
import re
import zlib
from pathlib import Path

from lodflow_core.files import damaged, map_file

SEAL_KEY = "lodflow.crc32"
UNSEALED = "at 0000000000000000: 00000000"
_SEAL = re.compile(rb"at ([0-9a-f]{16}): ([0-9a-f]{8})")


def _find(file: mmap.mmap) -> re.Match[bytes] | None:
    footer = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    key = file.rfind(SEAL_KEY.encode(), max(0, footer))
    return None if key < 0 else _SEAL.search(file[key : key + 64])


def _place_and_checksum(file: mmap.mmap, seal: bytes) -> tuple[int, int]:
    place = file.rfind(seal)
    with memoryview(file) as view:
        return place, zlib.crc32(view[place + len(seal) :], zlib.crc32(view[:place]))


def seal_parquet(path: Path) -> None:
    """Fill in the entry that the file's metadata holds as `UNSEALED`."""
    with map_file(path) as mapped:
        place, checksum = _place_and_checksum(mapped, UNSEALED.encode())
    with open(path, "rb+") as file:
        file.seek(place)
        file.write(b"at %016x: %08x" % (place, checksum))


def check_parquet_seal(path: Path) -> None:
    """Verify the checksum. Ignore one at the wrong offset: it was copied from another file."""
    with map_file(path) as mapped:
        seal = _find(mapped)
        if seal is None or mapped.rfind(seal[0]) != int(seal[1], 16):
            return
        if _place_and_checksum(mapped, seal[0])[1] != int(seal[2], 16):
            raise damaged(path, "its checksum is wrong")

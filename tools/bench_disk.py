"""Times a plain read of files from a cold disk: the yardstick for loading a model or a cache."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

READERS = 8
STRETCH_BYTES = 256 << 20  # of a large file, for one reader
PIECE_BYTES = 1 << 20


def forget(files: list[Path]) -> None:
    """Drops them from the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # or pages that are not yet written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_stretch(path: Path, start: int) -> None:
    piece = bytearray(PIECE_BYTES)
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while file.tell() < start + STRETCH_BYTES and file.readinto(piece):
            pass


def time_reading(files: list[Path]) -> float:
    """Leaves the files out of the page cache too."""
    stretches = [(path, start) for path in files for start in range(0, path.stat().st_size, STRETCH_BYTES)]
    forget(files)
    began = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(lambda stretch: read_stretch(*stretch), stretches))
    seconds = time.perf_counter() - began
    forget(files)
    return seconds

#!/usr/bin/env python3
"""Compiles the code and its tests for macOS with Zig's clang and Apple's headers: check_macos.py BUILD.

It also checks that src/base, where the systems differ, defines all of its functions that are called. `make release`
does the whole link. This needs `pip install ziglang`, llvm-nm-$LLVM, and a configured build for the definitions.
"""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Only these are taken from the system, whose other headers are Linux's.
LIBRARY_HEADERS = (
    "cmocka.h curl llhttp.h pcre2.h sha1.h sodium sodium.h sqlite3.h utf8proc.h uv uv.h xxhash.h yyjson.h "
    "zconf.h zlib.h zstd.h zstd_errors.h "
    "gif_lib.h jconfig.h jmorecfg.h jpeglib.h libdeflate.h png.h pngconf.h pnglibconf.h webp"
).split()
FLAGS = "-target aarch64-macos.15.0 -mcpu=apple_m1 -std=gnu17 -O0 -g0 -fno-sanitize=all".split()
WARNINGS = ["-Wall", "-Wextra", "-Werror"]  # for the product; a test need only compile
# What a Mac does not build: AMX, the other drivers and their tests, and the stand-in for Metal.
LEFT_OUT = re.compile(r"/(amx|cuda|vulkan)/|^tests/(metal/|.*(cuda|vulkan))")


def link_library_headers(folder: Path) -> None:
    for name in LIBRARY_HEADERS:
        found = [*Path("/usr/include").glob(name), *Path("/usr/include").glob(f"*-linux-gnu/{name}")]
        if found:
            (folder / name).symlink_to(found[0])


def portable_sources(build: Path) -> dict[Path, list[str]]:
    """Each source with its own definitions. The CPU's kernels are taken once, as NEON."""
    sources = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        path = os.path.relpath(source, ROOT)
        if not path.startswith(("src/", "tests/")) or LEFT_OUT.search(path):
            continue
        words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        flags = [word for word in words if re.match(r"-D|-I|-isystem.*(llhttp|yyjson)", word)]
        flags = ["-DINSTRUCTION_SET=neon" if flag.startswith("-DINSTRUCTION_SET=") else flag for flag in flags]
        flags = [flag for flag in flags if flag != "-DHEARTH_CUDA"]
        sources[source] = flags + (WARNINGS if path.startswith("src/") else ["-DHEARTH_NO_VULKAN"])
    return sources


def missing_from_base(objects: list[Path]) -> set[str]:
    def symbols(option: str) -> set[str]:
        command = [f"llvm-nm-{os.environ.get('LLVM', '22')}", "--just-symbol-name", option, *map(str, objects)]
        return {name.removeprefix("_") for name in subprocess.check_output(command, text=True).split()}

    headers = "".join(path.read_text() for path in (ROOT / "src/base").rglob("*.h"))
    declared = set(re.findall(r"^\w[\w *]*?(\w+)\([^{;]*\);", headers, re.MULTILINE))
    return declared & symbols("--undefined-only") - symbols("--defined-only")


def main(build: Path) -> int:
    package = importlib.util.find_spec("ziglang")
    if not package or not package.origin:
        sys.exit("ziglang is not installed")
    zig = Path(package.origin).with_name("zig")
    sources = portable_sources(build)
    with tempfile.TemporaryDirectory() as folder:
        link_library_headers(Path(folder))
        environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": folder, "ZIG_GLOBAL_CACHE_DIR": folder}

        def compiles(index: int, source: Path) -> bool:
            command = [str(zig), "cc", *FLAGS, *sources[source], "-isystem", folder, "-c", str(source)]
            return subprocess.run([*command, "-o", f"{folder}/{index}.o"], env=environment, check=False).returncode == 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = sum(pool.map(compiles, range(len(sources)), sources))
        missing = missing_from_base(list(Path(folder).glob("*.o"))) if compiled == len(sources) else set()
    for name in sorted(missing):
        print(f"{name} is not defined for macOS")
    print(f"macOS on Arm: {compiled} of {len(sources)} files compile")
    return 0 if 0 < compiled == len(sources) and not missing else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)

#!/usr/bin/env python3
"""Runs clang-tidy on the project's C files in a build folder, and prints only what it finds: tidy.py BUILD."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def is_clean(build: Path, source: Path) -> bool:
    # The compile commands may be GCC's.
    tolerance = ["--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-error"]
    command = [f"clang-tidy-{os.environ.get('LLVM', '22')}", "-p", str(build), "--quiet", *tolerance, str(source)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode:
        print(result.stdout, end="", flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    compiled = {Path(entry["file"]).resolve() for entry in json.loads((build / "compile_commands.json").read_text())}
    own = (path for path in compiled if path.is_relative_to(ROOT) and not path.is_relative_to(build.resolve()))
    sources = sorted(path for path in own if path.suffix == ".c")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(lambda source: is_clean(build, source), sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if 0 < clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)

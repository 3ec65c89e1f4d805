"""Runs clang-tidy once on each of the project's sources that a build folder has compiled.

Usage: tidy.py BUILD-FOLDER [PART OF A PATH...]

The sources of a unity group are checked together. The emulator's tests compile the CUDA sources as
C++, which is how clang-tidy gets to see them.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Entry = dict[str, str]

#: clang-tidy brings no omp.h, and GCC's does not parse with it.
OMP_H = 'extern "C" int omp_get_max_threads(), omp_get_thread_num(), omp_in_parallel();\n'


def sources_of(entry: Entry) -> set[str]:
    if "/Unity/" not in entry["file"]:
        return {entry["file"]}
    return set(re.findall(r'#include "(.+)"', Path(entry["file"]).read_text()))


def library_headers(compiler: str) -> list[str]:
    """Options for the compiler's own C++ library, where clang would take the system's."""
    line = [compiler, "-xc++", "-E", "-v", os.devnull]
    said = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    folders = re.findall(r"^ (\S+/c\+\+\S*)$", said, re.MULTILINE)
    return ["-nostdinc++", *(f"-isystem{folder}" for folder in folders)]


def main() -> int:
    build, wanted = Path(sys.argv[1]).resolve(), sys.argv[2:] or [""]
    tracked = subprocess.check_output(["git", "ls-files", "*.cpp", "*.cu"], text=True).splitlines()
    left = {os.path.abspath(name) for name in tracked if any(part in name for part in wanted)}
    entries: list[Entry] = json.loads((build / "compile_commands.json").read_text())
    entries = [entry for entry in entries if "nvcc" not in entry["command"]]
    compiler = shlex.split(entries[0]["command"])[0]
    # These folders are in no build that has CUDA.
    includes = " ".join(re.findall(r"-I\S+|-isystem \S+", entries[0]["command"]))
    command = f"{compiler} -std=c++23 {includes} -c "
    database = build / "tidy"
    (database / "Unity").mkdir(parents=True, exist_ok=True)
    others = database / "Unity/others.cpp"
    pattern = re.compile(r"/(examples|no_cuda)/")
    others.write_text(
        "".join(f'#include "{name}"  // NOLINT\n' for name in sorted(left) if pattern.search(name))
    )
    entries.append(
        {"file": str(others), "directory": os.getcwd(), "command": command + str(others)}
    )

    chosen = []
    for entry in entries:
        if sources_of(entry) & left:
            left -= sources_of(entry)
            chosen.append(entry)
    (database / "compile_commands.json").write_text(json.dumps(chosen))
    (database / "omp.h").write_text(OMP_H)
    options = [*library_headers(compiler), f"-isystem{database}", "-Wno-unknown-warning-option"]
    line = ["clang-tidy", "--quiet", f"-p={database}", "--config-file=.clang-tidy"]
    line += [f"--extra-arg={option}" for option in options]

    def check(entry: Entry) -> bool:
        result = subprocess.run([*line, entry["file"]], capture_output=True, text=True)
        if result.returncode:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, chosen))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} groups of sources are clean")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

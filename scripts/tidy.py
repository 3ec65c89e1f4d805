"""Runs clang-tidy once on each of the project's sources that a build folder has compiled."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main() -> int:
    build = Path(sys.argv[1])
    tracked = subprocess.check_output(["git", "ls-files"], text=True).splitlines()
    ours = {str(Path(name).resolve()) for name in tracked}
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {e["file"]: e for e in entries if e["file"] in ours and "nvcc" not in e["command"]}
    for example in (name for name in ours if name.endswith(".cpp") and "/examples/" in name):
        command = f"c++ -std=c++23 -Iinclude -c {example}"
        commands[example] = {"file": example, "directory": os.getcwd(), "command": command}
    database = build / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(list(commands.values())))
    # clang-tidy brings no omp.h, and GCC's does not parse with it.
    (database / "omp.h").write_text('extern "C" int omp_get_max_threads();\n')

    def check(source: str) -> bool:
        line = [
            "clang-tidy",
            "--quiet",
            f"-p={database}",
            f"--extra-arg=-isystem{database.resolve()}",
            source,
        ]
        result = subprocess.run(line, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, sorted(commands)))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs the benchmarks named, or all that this machine can run, each in a process of its own."""

import importlib.util
import subprocess
import sys

import cubepy

ANYWHERE = ("probes", "plain", "launch", "tools", "compile_time", "accuracy")
ON_CUDA = ("tiles", "library")


def available() -> tuple[str, ...]:
    try:
        cubepy.client("cuda")
    except cubepy.DeviceError as error:
        print(f"Leaving out {' and '.join(ON_CUDA)}: {error}")
        return ANYWHERE
    if missing := [name for name in ("torch", "triton") if not importlib.util.find_spec(name)]:
        print(f"Leaving out {' and '.join(ON_CUDA)}: they need {' and '.join(missing)}")
        return ANYWHERE
    return ANYWHERE + ON_CUDA


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in ANYWHERE + ON_CUDA]:
        sys.exit(f"unknown benchmark {unknown[0]}: choose from {', '.join(ANYWHERE + ON_CUDA)}")
    failed = False
    for name in names or available():
        print(f"\n## {name}\n", flush=True)
        failed |= subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

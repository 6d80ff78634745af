"""Runs the benchmarks named, or all that this machine can run, each in a process of its own."""

import importlib.util
import subprocess
import sys

import cubepy

# Each benchmark, and what it needs: "cuda" is a device, and the others are modules.
NEEDS = {
    "probes": (),
    "plain": (),
    "plain.suite": ("torch",),
    "material_points": (),
    "arrays": ("torch",),
    "launch": (),
    "tools": (),
    "compile_time": (),
    "accuracy": (),
    "tiles": ("cuda", "torch", "triton"),
    "library": ("cuda", "torch", "triton"),
}


def _is_present(need: str) -> bool:
    if need != "cuda":
        return importlib.util.find_spec(need) is not None
    try:
        cubepy.client("cuda")
    except cubepy.DeviceError:
        return False
    return True


def available() -> list[str]:
    found = []
    for name, needs in NEEDS.items():
        if missing := [need for need in needs if not _is_present(need)]:
            print(f"Leaving out {name}: it needs {' and '.join(missing)}")
        else:
            found.append(name)
    return found


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in NEEDS]:
        sys.exit(f"unknown benchmark {unknown[0]}: choose from {', '.join(NEEDS)}")
    failed = False
    for name in names or available():
        print(f"\n## {name}\n", flush=True)
        failed |= subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

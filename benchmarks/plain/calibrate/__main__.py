from __future__ import annotations

import argparse
import json
from pathlib import Path

from benchmarks.plain import calibrate


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.plain.calibrate",
        description=calibrate.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("time", help="time several schedules of each kernel").add_argument
    add("file", type=Path, help="to write, with a line for each schedule")
    add("--only", nargs="+", default=[], metavar="WORD", help="kernels with a word in their name")
    add("--schedules", type=int, default=12, help="for each kernel")
    add("--client", default="cuda")
    add("--seed", default="0")
    add("--jobs", type=int, default=12, help="processes that compile")
    commands.add_parser("fit", help="print the weights").add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    if options.command == "time":
        from benchmarks.plain.calibrate.samples import timed_samples

        with options.file.open("w") as file:
            for sample in timed_samples(
                options.client, options.only, options.schedules, options.seed, options.jobs
            ):
                print(json.dumps(sample), file=file, flush=True)
    else:
        from benchmarks.plain.calibrate.fitting import report

        lines = [line for file in options.files for line in file.read_text().splitlines()]
        print(report([json.loads(line) for line in lines]))


if __name__ == "__main__":
    main()

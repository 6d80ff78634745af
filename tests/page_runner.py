"""Runs the blocks that `test_docs.py` gives it on stdin, as if they were a user's script."""

import contextlib
import io
import json
import linecache
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path


def run_python(code, names, expected):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(code, names)
        except Exception as error:
            if expected not in [kind.__name__ for kind in type(error).__mro__]:
                raise
            print(f"{expected}: {error}")
        else:
            assert not expected, f"no {expected} was raised"
    return output.getvalue()


def run_commands(text):
    output = ""
    for command in re.findall(r"^cubepy .*", text.replace("\\\n", " "), re.M):
        words = shlex.split(command, comments=True)
        done = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stderr}"
        output += done.stdout
    return output


def check_printed(text, output, where):
    """`...` stands for any text, and spaces do not count."""
    pattern = ".*?".join(re.escape("".join(part.split())) for part in text.split("..."))
    assert re.search(pattern, "".join(output.split())), f"{where} was not printed, but:\n{output}"


def main(page, blocks):
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[0], sys.breakpointhook, output = "", lambda: None, ""
    for language, text, line, marks in blocks:
        if "file" in marks:
            Path(marks["file"]).write_text(text, "utf-8")
        if language == "python":
            name, source = f"<{page}>", "\n" * line + text
            linecache.cache[name] = len(source), None, source.splitlines(True), name
            output = run_python(compile(source, name, "exec"), vars(module), marks.get("raises"))
        elif language == "sh":
            output = run_commands(text)
        elif "prints" in marks:
            check_printed(text, output, f"{page}:{line}")


main(*json.load(sys.stdin))

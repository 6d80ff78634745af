"""Runs the code of the README and of every page of the manual.

A page's Python blocks run in order, as one script, in an empty folder. A comment on the line before
a block changes that:

    <!-- needs: cuda -->         it runs only where there is that device, or that module
    <!-- file: kernel.py -->     it is also saved under that name
    <!-- raises: IndexError -->  it must raise that
    <!-- prints -->              for a plain block: the block before printed or raised these lines

In a shell block, the lines that start with `cubepy` are run there too.
"""

import importlib.util
import inspect
import json
import re
from typing import NamedTuple

import pytest

import cubepy
from tests.tools import ROOT, has_cuda, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs/reference.md"
_BLOCK = re.compile(r"((?:^<!--.*-->\n)*)^```(\w*)\n((?s:.*?))^```$", re.M)


class Block(NamedTuple):
    language: str
    text: str
    line: int
    marks: dict[str, str]


def blocks_of(text):
    return [
        Block(
            found[2],
            found[3],
            text.count("\n", 0, found.start(3)),
            dict(re.findall(r"<!-- (\w+):? ?(.*?) ?-->", found[1])),
        )
        for found in _BLOCK.finditer(text)
    ]


def is_present(need):
    return has_cuda() if need == "cuda" else importlib.util.find_spec(need) is not None


def run_page(page, folder):
    blocks = blocks_of(page.read_text("utf-8"))
    for block in blocks:
        assert block.marks.keys() <= {"needs", "file", "raises", "prints"}, block.marks
        if block.language == "python":
            compile("\n" * block.line + block.text, page, "exec")
    steps, skips = [], False
    for block in blocks:
        if "prints" not in block.marks:
            skips = not all(map(is_present, re.findall(r"\w+", block.marks.get("needs", ""))))
        steps += [] if skips else [block]
    job = json.dumps([str(page), steps])
    return python(ROOT / "tests/page_runner.py", input=job, cwd=folder)


def has_code(page):
    blocks = blocks_of(page.read_text("utf-8"))
    return any(
        b.language == "python" or (re.search("^cubepy ", b.text, re.M) and b.language == "sh")
        for b in blocks
    )


@pytest.mark.parametrize("page", [*filter(has_code, PAGES)], ids=lambda page: page.stem)
def test_a_pages_code_runs(tmp_path, page):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("text\n\n```python\n1 / 0\n```\n", r'page\.md>", line 4'),
        ("<!-- raises: KeyError -->\n```python\npass\n```\n", "no KeyError"),
        ("```python\nprint(1)\n```\n<!-- prints -->\n```\n2\n```\n", "was not printed"),
        ("```sh\ncubepy run absent.py\n```\n", "no such file"),
    ],
)
def test_a_wrong_page_is_found(tmp_path, text, complaint):
    (page := tmp_path / "page.md").write_text(text)
    done = run_page(page, tmp_path)
    assert done.returncode and re.search(complaint, done.stderr)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page, page.parent / path if path else page, anchor)
        for page in (*PAGES, ROOT / "CHANGELOG.md")
        for path, anchor in re.findall(
            r"(?<![\w\]])\[[^]\n]+\]\(([\w./-]*)#?([\w-]*)\)",
            re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")),
        )
    ]
    assert len(links) > 10
    broken = [
        (page.name, target.name, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_source_files_that_pages_name_exist():
    """A page may leave out the start of a path, as in `ir/ops.py`."""
    folders = "benchmarks cubepy examples probes scripts tests".split()
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {
        (page.name, path)
        for page in PAGES
        for path in re.findall(r"`([a-z_/]+\.py)`", page.read_text("utf-8"))
    }
    assert len(named) > 10
    assert [x for x in named if not any(file.endswith(f"/{x[1]}") for file in files)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_public_name():
    """If not, run `python -m scripts.write_reference`."""
    found = set(re.findall(r"\w+", " ".join(re.findall("`.*?`", REFERENCE.read_text("utf-8")))))
    modules = [cubepy, *filter(inspect.ismodule, (getattr(cubepy, n) for n in cubepy.__all__))]
    assert [name for module in modules for name in module.__all__ if name not in found] == []

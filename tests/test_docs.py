import re

import pytest

from tests.tools import ROOT, python


@pytest.mark.parametrize("page", ["README.md", "docs/tiles.md"])
def test_a_pages_code_runs(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks))
    done = python(tmp_path / "page.py")
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\(([\w./-]+\.\w+|LICENSE)[#)]", page.read_text())
    ]
    assert len(links) > 10
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []

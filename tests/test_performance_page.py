"""The tables in the manual are those that the committed results give."""

import pytest

from benchmarks.library import report as library
from benchmarks.plain import report as plain

START, END = "<!-- results -->\n", "<!-- end of results -->"


@pytest.mark.parametrize("report", [plain, library], ids=["plain", "library"])
def test_the_page_shows_the_committed_results(report):
    text = report.PAGE.read_text()
    assert text.count(START) == text.count(END) == 1
    before, _, rest = text.partition(START)
    tables, _, after = rest.partition(END)
    assert "| --- |" in tables
    assert report.page(before + START + END + after, report.load()) == text

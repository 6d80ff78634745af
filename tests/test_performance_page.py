from benchmarks.library import report as library
from benchmarks.plain import report as plain_report


def test_the_page_shows_the_committed_results():
    text, results = plain_report.PAGE.read_text(), plain_report.load()
    assert results["runs"]
    assert plain_report.page(text, results) == text


def test_the_librarys_page_shows_its_committed_results():
    text, rows = library.PAGE.read_text(), library.load()
    assert library.page(text, rows) == text

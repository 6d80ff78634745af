from benchmarks import plain_report


def test_the_page_shows_the_committed_results():
    text, results = plain_report.PAGE.read_text(), plain_report.load()
    assert results["runs"]
    assert plain_report.page(text, results) == text

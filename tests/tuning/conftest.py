import pytest

from cubepy.tuning import search, tuner


@pytest.fixture(autouse=True)
def searches(monkeypatch):
    """The names of the kernels that were timed, briefly."""
    names = []

    def counted(name, *args):
        names.append(name)
        return search.search(name, *args)

    monkeypatch.setattr(tuner, "search", counted)
    monkeypatch.setattr(search, "_SECONDS_EACH", 0.001)
    monkeypatch.delenv("CUBEPY_TUNING_FILE", raising=False)
    return names


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEPY_TUNING_FILE", str(path := tmp_path / "tuned.jsonl"))
    return path

"""However an export ends, its folder loads as all the old modules or all the new."""

import itertools
import shutil
import threading

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, cube, f32
from cubepy.cli.saving import save_dump, save_export
from cubepy.loading import journal
from tests.file_failures import FAILURES, fail_at


def modules(factor, dims):
    @cube(launch=True)
    def scale(x: Array[f32]):
        x[ABSOLUTE_POS] *= factor

    return {name: scale.compile("cpu", cube_dim=dim) for name, dim in dims.items()}


@pytest.fixture(scope="module")
def old():
    return modules(2, {"scale.o": 1, "scale.b.o": 2, "scale.gone.o": 3})


@pytest.fixture(scope="module")
def new():
    return modules(10, {"scale.o": 1, "scale.b.o": 2, "scale.added.o": 4})


def checksums(export):
    return {module.manifest["checksum"] for module in export.values()}


def loaded(folder):
    return {manifest["checksum"] for manifest in cubepy.load(folder).scale.manifests}


def names(folder):
    return {path.name for path in folder.iterdir()}


def files_of(export):
    return {*export, *(name.removesuffix(".o") + ".json" for name in export)}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_at_any_file_operation(tmp_path, old, new, failure, monkeypatch):
    monkeypatch.setattr(journal.os, "fsync", journal.os.fstat)  # the disk's time is not the point
    save_export(first := tmp_path / "first", old)
    (first / "notes.txt").write_text("mine")
    outcomes, unfinished = [], 0
    for step in itertools.count():
        folder = shutil.copytree(first, tmp_path / str(step))
        failed = fail_at(step, failure, lambda: save_export(folder, new))  # noqa: B023
        outcomes.append([checksums(old), checksums(new)].index(loaded(folder)))
        # Another host reads the files as they lie.
        seen = {path.read_bytes() for path in folder.glob("*.o")}
        assert any(seen <= {module.binary for module in export.values()} for export in (old, new))
        unfinished += any(path.is_dir() for path in folder.iterdir())
        save_export(folder, old)
        assert names(folder) == {*files_of(old), "notes.txt"} and loaded(folder) == checksums(old)
        if not failed:
            break
    assert 0 in outcomes and outcomes[-1] == 1 and step > 30
    assert unfinished > 20 if failure == "killed" else not unfinished


def test_an_unfinished_export_launches_as_the_new_one(tmp_path, old, new):
    for step in itertools.count():
        save_export(folder := tmp_path / str(step), old)
        assert fail_at(step * 3, "killed", lambda: save_export(folder, new))
        if (folder / "scale.added.o").exists():
            break
    assert not (folder / "scale.json").exists()
    for dim in (1, 2, 4):
        cubepy.load(folder).scale.launch("cpu", 4 // dim, dim, x := np.ones(4, "f4"))
        assert x.tolist() == [10] * 4


def test_exports_and_loads_at_once(tmp_path, old, new):
    save_export(tmp_path, old)
    writers = [
        threading.Thread(target=lambda e=export: [save_export(tmp_path, e) for _ in range(10)])
        for export in (old, new)
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert loaded(tmp_path) in (checksums(old), checksums(new))
    assert names(tmp_path) in (files_of(old), files_of(new))


@pytest.mark.parametrize("text", ['{"format_version": 7}', "// mine\n{}", "[]"])
def test_another_programs_json_is_never_replaced(tmp_path, new, text):
    (tmp_path / "scale.json").write_text(text)
    with pytest.raises(ValueError, match="not a manifest"):
        save_export(tmp_path, new)
    assert names(tmp_path) == {"scale.json"} and (tmp_path / "scale.json").read_text() == text


def test_a_damaged_manifest_is_replaced(tmp_path, old, new):
    save_export(tmp_path, old)
    (tmp_path / "scale.json").write_text('{"format_v')
    save_export(tmp_path, new)
    assert loaded(tmp_path) == checksums(new)


def test_a_dump_does_not_replace_a_part_of_an_export(tmp_path, old, new):
    save_export(tmp_path, old)
    with pytest.raises(ValueError, match="a part of the export"):
        save_dump(tmp_path, {"scale.o": new["scale.o"]}, spares_exports=True)
    assert loaded(tmp_path) == checksums(old)

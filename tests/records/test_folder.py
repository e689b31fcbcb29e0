import json
import os
import threading

from perfd._records import folder
from perfd._records.folder import Writer, default_folder, prune
from tests.records.launches import record_of


def fill(path, count, size=10):
    names = [f"20260101T00000{number}Z-0000000{number}.json" for number in range(count)]
    for number, name in enumerate(names):
        (path / name).write_bytes(b"x" * size)
        os.utime(path / name, (number, number))
    return names


def test_the_oldest_records_go_and_other_files_stay(tmp_path):
    names = fill(tmp_path, 6)
    others = ["baseline.json", "notes.txt", f".{names[0]}.7"]
    for name in (*others, f".{names[1]}.8"):
        (tmp_path / name).write_bytes(b"x" * 1000)
    for name in ("baseline.json", "notes.txt", f".{names[1]}.8"):  # the last was left by a kill
        os.utime(tmp_path / name, (0, 0))
    prune(tmp_path, most_files=4)
    assert set(os.listdir(tmp_path)) == {*others, *names[2:]}
    prune(tmp_path, most_bytes=25)
    assert set(os.listdir(tmp_path)) == {*others, *names[4:]}


def test_a_writer_keeps_its_folder_within_the_bound(tmp_path):
    names = fill(tmp_path, 2)
    os.truncate(tmp_path / names[0], folder.MOST_FOLDER_BYTES)
    os.utime(tmp_path / names[0], (0, 0))
    writer, record = Writer(tmp_path, print), record_of()
    writer.save(record)
    writer.close()
    assert set(tmp_path.iterdir()) == {tmp_path / names[1], writer.saved_path(record["id"])}


def test_a_disk_that_hangs_holds_up_no_save_and_costs_one_warning(tmp_path, monkeypatch):
    may_go_on, warnings = threading.Event(), []
    monkeypatch.setattr(os, "fsync", lambda _: may_go_on.wait())
    monkeypatch.setattr(folder, "_CLOSE_SECONDS", 0.01)
    writer, record = Writer(tmp_path, warnings.append), record_of()
    for pid in range(1, 100):
        writer.save(record | {"pid": pid})
    writer.close()
    assert (len(warnings), writer.saved_path(record["id"])) == (1, None)
    may_go_on.set()
    monkeypatch.setattr(folder, "_CLOSE_SECONDS", 30)
    writer.close()
    assert json.loads(writer.saved_path(record["id"]).read_bytes())["pid"] == 99


def test_the_default_folder_follows_the_xdg_rules(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert str(default_folder({"XDG_STATE_HOME": "/state"})) == "/state/perfd/runs"
    for environ in ({}, {"XDG_STATE_HOME": ""}, {"XDG_STATE_HOME": "relative"}):
        assert str(default_folder(environ)) == "/home/me/.local/state/perfd/runs"

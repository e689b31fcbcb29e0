from tests.support.processes import PERFD, ROOT, contents, run


def write(*arguments):
    return run([*PERFD, "dashboards", *arguments])


def test_it_writes_the_bundle_and_may_be_repeated(tmp_path):
    for _ in range(2):
        assert write(tmp_path / "new folder").returncode == 0
        assert contents(tmp_path / "new folder") == contents(ROOT / "grafana")


def test_an_edited_file_is_replaced_only_by_force(tmp_path):
    edited = tmp_path / "rules/perfd.yaml"
    edited.parent.mkdir()
    edited.write_text("mine")
    result = write(tmp_path)
    assert (result.returncode, list(contents(tmp_path).values())) == (2, [b"mine"])
    assert str(edited) in result.stderr
    assert write(tmp_path, "--force").returncode == 0
    assert contents(tmp_path) == contents(ROOT / "grafana")


def test_a_file_in_place_of_the_folder_gets_one_line(tmp_path):
    (tmp_path / "file").touch()
    (line,) = write(tmp_path / "file").stderr.splitlines()
    assert "Not a directory" in line

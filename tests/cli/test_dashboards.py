import pytest

from tests.support.dashboards import bundle
from tests.support.processes import PERFD, contents, run


def write(*arguments):
    return run([*PERFD, "dashboards", *arguments])


def test_use_rules_writes_the_other_dashboards_in_the_same_place(tmp_path):
    assert write(tmp_path, "--use-rules").returncode == 0
    assert contents(tmp_path) == bundle("dashboards-with-rules")


def test_the_links_of_every_alert_lead_to_the_given_grafana(tmp_path):
    assert write(tmp_path, "--grafana-url=https://example.org/grafana/").returncode == 0
    rules = (tmp_path / "rules/perfd.yaml").read_text()
    assert rules.count('_url: "https://example.org/grafana/d/') == 2 * rules.count("- alert:")


@pytest.mark.parametrize("url", ["example.org", 'http://a/"', "http://a/{{x}}", "http://a?b=1", ""])
def test_a_grafana_url_that_would_break_the_rules_is_refused(url, tmp_path):
    result = write(tmp_path, f"--grafana-url={url}")
    assert (result.returncode, "--grafana-url" in result.stderr, contents(tmp_path)) == (
        2,
        True,
        {},
    )


def test_it_writes_the_bundle_and_may_be_repeated(tmp_path):
    for _ in range(2):
        assert write(tmp_path / "new folder").returncode == 0
        assert contents(tmp_path / "new folder") == bundle()


def test_an_edited_file_is_replaced_only_by_force(tmp_path):
    edited = tmp_path / "rules/perfd.yaml"
    edited.parent.mkdir()
    edited.write_text("mine")
    result = write(tmp_path)
    assert (result.returncode, list(contents(tmp_path).values())) == (2, [b"mine"])
    assert str(edited) in result.stderr
    assert write(tmp_path, "--force").returncode == 0
    assert contents(tmp_path) == bundle()


def test_a_file_in_place_of_the_folder_gets_one_line(tmp_path):
    (tmp_path / "file").touch()
    (line,) = write(tmp_path / "file").stderr.splitlines()
    assert "Not a directory" in line

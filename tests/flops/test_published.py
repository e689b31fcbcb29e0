import pytest
from pytest import approx

from tests.flops.published import ROWS, markdown, recomputed
from tests.support.processes import ROOT


@pytest.mark.parametrize("row", ROWS, ids=[row["id"] for row in ROWS])
def test_a_published_result_is_reproduced(row):
    ours = {key: recomputed(row)[key] for key in row["published"]}
    assert ours == approx(row["published"], rel=row["tolerance"])


def test_the_docs_show_the_table():
    assert (ROOT / "docs/published.md").read_text() == markdown(), "run `make docs`"

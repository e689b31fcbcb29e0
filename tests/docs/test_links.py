"""Every link in the manual leads somewhere, and the README leads to every page."""

import re

import pytest
from markdown_it import MarkdownIt

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links_of(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    targets = [each.attrs.get("href") or each.attrs.get("src") for each in inline]
    return [target for target in targets if target and "://" not in target]


def anchors_of(page):
    """GitHub keeps a heading's letters, digits, `-` and `_`, and turns its spaces into `-`."""
    tokens = tokens_of(page)
    titles = [tokens[i + 1].content for i, each in enumerate(tokens) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    assert [link for link in links_of(page) if is_broken(link)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(PAGES[0])}
    assert set(PAGES[1:]) - linked == set()

import pytest

from tests.support.browser import browser, look
from tests.support.processes import wait_for


@pytest.fixture(scope="session")
def chromium():
    driver = browser()
    yield driver
    driver.quit()


class Page:
    def __init__(self, driver):
        self.driver, self.js = driver, driver.execute_script

    def open(self, address, fragment=""):
        return self.visit(f"http://{address}/", fragment)

    def visit(self, url, fragment=""):
        self.url = url
        self.driver.get(url + fragment)
        return self

    def texts(self, selector):
        found = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.js(f"return {found}.map(e => e.textContent)", selector)

    def when(self, selector, count=1):
        return wait_for(lambda: len(texts := self.texts(selector)) >= count and texts)

    def figures(self):
        """The headline figures of a run, by their names."""
        self.when(".figures")
        names, values = self.texts("dt"), self.texts("dd")
        return dict(zip(names, values, strict=True))

    def column(self, table, number=1):
        return self.texts(f"{table} td:nth-child({number})")

    def place(self, selector, text="", across=0.5):
        """Scroll to the first such element with this text, and return a point in it."""
        script = """
            const [selector, text, across] = arguments;
            const all = [...document.querySelectorAll(selector)];
            const found = all.find(e => e.textContent.includes(text));
            found.scrollIntoView({block: "center"});
            const box = found.getBoundingClientRect();
            return {x: box.left + across * box.width, y: box.top + box.height / 2};"""
        return self.js(script, selector, text, across)

    def hover(self, *where):
        self._mouse("mouseMoved", self.place(*where))

    def click(self, *where):
        point = self.place(*where) | {"button": "left", "clickCount": 1}
        self._mouse("mousePressed", point)
        self._mouse("mouseReleased", point)

    def tap(self, *where):
        for kind, points in (("touchStart", [self.place(*where)]), ("touchEnd", [])):
            event = {"type": kind, "touchPoints": points}
            self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", event)

    def _mouse(self, kind, point):
        self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": kind, **point})

    def has_foreign_elements(self):
        return self.js("return document.querySelector('main script, main img, .tip img') !== null")

    def check_phone_and_colours(self):
        brightness = {}
        for is_dark in (False, True):
            look(self.driver, 360, 740, is_dark=is_dark)
            assert self.js("return document.documentElement.scrollWidth") <= 360
            colour = self.js("return getComputedStyle(document.body).backgroundColor")
            brightness[is_dark] = int(colour.removeprefix("rgb(").split(",")[0])
        assert brightness[True] < 50 < 200 < brightness[False]


@pytest.fixture
def page(chromium):
    """Each visit must load all that it asks for, from its own address alone, and log no error."""
    look(chromium, 1100, 900)
    chromium.get_log("browser")
    yield (page := Page(chromium))
    loaded = page.js("return performance.getEntriesByType('resource').map(e => e.name)")
    assert all(url.startswith(page.url) for url in loaded)
    chromium.get("about:blank")
    assert [e for e in chromium.get_log("browser") if "ERR_CONNECTION" not in e["message"]] == []

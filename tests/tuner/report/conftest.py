"""The page, in headless Chromium."""

import json
from urllib.parse import urlencode

import pytest

import tuner
from registry import Registry
from scripts.browser import Browser, find_chromium
from tuner.report.page import render


class Page:
    def __init__(self, browser, path):
        self.browser, self.path, self.evaluate = browser, path, browser.evaluate

    def open(self, db, **screen):
        tuner.write_report(db, self.path)
        self.browser.open(self.path, **screen)

    def all(self, selector, value="e.textContent"):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return self.evaluate(f"[...{found}].map((e) => {value})")

    def text(self, selector):
        return " ".join(self.all(selector))

    def click(self, selector):
        clicks = "e.dispatchEvent(new MouseEvent('click', { bubbles: true }))"
        assert len(self.all(selector, clicks)) == 1

    def enter(self, selector, value):
        self.all(selector, f"(e.value = {json.dumps(value)}, e.dispatchEvent(new Event('input')))")

    def view(self, name):
        self.click(f"[data-view={name}]")
        return self.text(f"#{name}:not([hidden])")

    def press(self, *keys):
        for key in keys:
            code = {"windowsVirtualKeyCode": 9} if key == "Tab" else {}
            self.browser.call("Input.dispatchKeyEvent", type="keyDown", key=key, **code)

    def back(self):
        goes = "new Promise((ok) => (addEventListener('popstate', ok), history.back()))"
        self.browser.call("Runtime.evaluate", expression=goes, awaitPromise=True)

    def visit(self, **address):
        """Open a link afresh, as whoever it was sent to would."""
        for url in ("about:blank", f"{self.path.as_uri()}#{urlencode(address)}"):
            self.browser.events.clear()
            self.browser.call("Page.navigate", url=url)
            while not self.browser.seen("Page.loadEventFired"):
                self.evaluate("0")

    def is_in_view(self, selector):
        [box] = self.all(selector, "e.getBoundingClientRect().toJSON()")
        return 0 <= box["top"] < box["bottom"] <= self.evaluate("innerHeight")

    @property
    def focused(self):
        return self.evaluate("document.activeElement.textContent")

    def show(self, data, **screen):
        self.path.write_text(render(data))
        self.browser.open(self.path, **screen)

    @property
    def names(self):
        return self.all("#table .name")


@pytest.fixture(scope="module")
def browser():
    program = find_chromium()
    if program is None:
        pytest.skip("Chromium is not installed: install it, or name it in $CHROMIUM")
    with Browser(program) as started:
        yield started


@pytest.fixture
def page(browser, tmp_path):
    """Whatever a test does, the page raises no error and asks for nothing beyond itself."""
    page = Page(browser, tmp_path / "report.html")
    yield page
    assert page.evaluate("/NaN|undefined|Infinity/.test(byId('main').innerHTML)") is False
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
    asked = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {url.partition("#")[0] for url in asked} - {"data:,"} == {page.path.as_uri()}


@pytest.fixture
def db():
    with Registry(":memory:") as registry:
        yield registry

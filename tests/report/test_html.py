"""The page in headless Chromium."""

import shutil

import pytest

from harness import needs
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._report.fleet import build_fleet
from pytest_hwmatrix._report.html import fleet_html
from pytest_hwmatrix._report.merge import Merged
from reports import report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [needs("playwright"), pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")]
NASTY = "x.py::</script><img src=x onerror=\"document.title='owned'\">@DATA@"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tests = [f"tests/test_{n // 100}.py::test_{n}" for n in range(20_000)]
    merged = Merged()
    merged.add(
        report(
            NASTY,
            *((test, "cpu", "passed") for test in tests),
            (NASTY, None, "skipped", Needs(nvlink=8), {"reason": NASTY}),
        )
    )
    merged.add(
        report("gpu", (tests[777], "cuda", "failed", {"reason": "wrong by 0.5"}), machine="h100x8", complete=False)
    )
    path = tmp_path_factory.mktemp("html") / "fleet.html"
    path.write_text(fleet_html(build_fleet(merged)), encoding="utf-8")
    return path


@pytest.fixture
def page(browser, path):
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", lambda error: events.append(error))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert events == [path.as_uri()]


def rows(page):
    return page.locator("tbody th").all_inner_texts()


def test_it_opens_on_files_with_a_card_per_runner(page):
    assert page.locator("#headline").inner_text().startswith("20001 tests, 2 runners")
    assert "8 x NVIDIA H100" in page.locator("#runners article").nth(1).inner_text()
    assert "incomplete" in page.locator("#warnings").inner_text()
    assert len(rows(page)) == 200
    page.click("#more")
    assert rows(page)[-1] == "x.py1 never ran"
    page.get_by_role("button", name="tests/test_7.py").click()
    assert len(rows(page)) == 100


def test_filters_search_and_the_reason_on_a_click(page):
    page.check("#by-test")
    page.check("#only-failed")
    assert rows(page) == ["tests/test_7.py::test_777"]
    page.get_by_role("button", name="✗ failed").click()
    assert "cuda: failed on gpu. wrong by 0.5" in page.locator("#detail").inner_text()
    page.uncheck("#only-failed")
    page.fill("#search", "TEST_19999")
    assert rows(page) == ["tests/test_199.py::test_19999"]


def test_names_stay_text(page):
    page.check("#by-test")
    page.check("#only-never")
    page.locator("tbody th button").click()
    assert page.locator("#detail h2").inner_text() == NASTY
    assert "Needs 8 cuda devices joined by NVLink" in page.locator("#detail").inner_text()
    assert page.locator("img").count() == 0


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_cells_have_enough_contrast(page, scheme):
    page.emulate_media(color_scheme=scheme)

    def luminance(name):
        colour = page.evaluate("name => getComputedStyle(document.body).getPropertyValue(name)", f"--{name}").lstrip(
            "#"
        )
        channels = bytes.fromhex(colour if len(colour) == 6 else "".join(2 * digit for digit in colour))
        return 0.05 + sum(
            weight * (channel / 255) ** 2.2 for weight, channel in zip((0.2126, 0.7152, 0.0722), channels, strict=True)
        )

    assert (luminance("page") > luminance("text")) == (scheme == "light")
    for background in ("good", "bad", "idle", "odd", "plan", "card"):
        darker, lighter = sorted([luminance(background), luminance("text")])
        assert lighter / darker >= 4.5, background

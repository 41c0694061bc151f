import shutil

import pytest

import spurious as sp
from testing.samples import TOY, make_chats

pytestmark = pytest.mark.slow

MARKUP_TEXT = "<script>document.title='ran'</script><img src=x> {{ 7 * 7 }} $\\frac{$ " + "unbroken" * 20


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        # No name resolves, so the browser's own background requests go nowhere.
        yield driver.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


def open_report(browser, run, width):
    page, requests = browser.new_page(viewport={"width": width, "height": 740}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := (run.folder / "report.html").resolve().as_uri())
    assert requests == [url]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    return page


@pytest.mark.parametrize("width", [1280, 360])
def test_headline_is_above_the_fold_and_report_is_legible(browser, screened_run, width):
    page = open_report(browser, screened_run, width)
    for text in (
        'answers tell "eval" from "real"',
        "Held-out accuracy",
        "Strongest baseline",
    ):
        assert page.get_by_text(text).first.bounding_box()["y"] < 740
    assert "calls, free" in page.locator("section").first.inner_text()
    assert page.get_by_role("img").count() == 8
    assert page.eval_on_selector_all("svg", "nodes => nodes.every(node => node.ariaLabel.length > 20)")
    assert page.locator("svg text").first.bounding_box()["height"] >= 10
    assert page.eval_on_selector_all(
        "section > .scroll", "nodes => nodes.every(node => node.scrollWidth <= node.clientWidth)"
    )
    last_cell = page.locator("details td", has_text=screened_run.result.questions[-1].text)
    assert not last_cell.is_visible()
    page.locator("summary").last.click()
    assert last_cell.is_visible()


def test_user_text_is_escaped(browser):
    labels = ["_$a^$<i>", '"><b>']
    sources = [sp.Source(make_chats(label, 12, mark=MARKUP_TEXT), label, label + MARKUP_TEXT) for label in labels]
    run = sp.screen(TOY + ",seed=1", sources, questions=[MARKUP_TEXT, "Name a river."], out="run")
    page = open_report(browser, run, 360)
    assert page.locator("script, img, i, b").count() == 0
    assert page.locator("td[data-heading=question]", has_text=MARKUP_TEXT).count()
    assert page.locator("td[data-heading=excerpt]", has_text="<img src=x> {{ 7 * 7 }}").count()
    assert {f'"{label}"' for label in labels} <= set(page.locator("svg text").all_text_contents())

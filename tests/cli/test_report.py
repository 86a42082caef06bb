import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
NAME = "</title><script>document.title='ran'</script>"
LABELS = ['"><b>bold</b>', "$\\frac{$ &amp;", "<img src=x onerror=alert(1)>"]
X = np.linspace(-1, 1, 200)
NOISE = np.random.default_rng(0).normal(size=200)


def report(cli, frame, options=""):
    frame.to_csv("a.csv", index=False)
    cli(f"fit a.csv --target y --no-log --report r.html {options}")
    return Path("r.html").read_text()


@pytest.mark.parametrize(
    ("y", "options", "verdict"),
    [
        (X**2 + 0.05 * NOISE, "", "underfits: "),
        (X + 0.1 * NOISE, "--model poly:12 --test-size 0.92", "overfits: "),
        (X + 0.1 * NOISE, "", "shows no clear sign"),
        (np.round(np.exp(6 + X**2) + 20 * NOISE), "--loss poisson", "underfits: "),
    ],
    ids=["underfits", "overfits", "neither", "counts"],
)
def test_the_verdict(cli, y, options, verdict):
    page = report(cli, pd.DataFrame({"x": X, "y": y}), options)
    assert f'"verdict">The model {verdict}' in page
    assert "<h2>Residuals</h2>" in page
    assert "Not available" not in page


def test_a_spoilt_row_is_the_most_influential(cli):
    frame = pd.DataFrame({"x": X, "y": X + 0.1 * NOISE, "part": [1, 1, 1, 0] * 50})
    frame.loc[5, "y"] = 30
    section = report(cli, frame, "--split part").partition("Most influential rows")[2]
    row, target, _, change = re.findall("<td>(.*?)</td>", section)[:4]
    assert (row, target) == ("7", "30")
    assert float(change) < 0


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not installed")
def test_in_a_browser_the_page_is_whole_and_names_stay_text(cli):
    classes = np.array(LABELS)[np.digitize(X + 0.4 * NOISE, [-0.3, 0.3])]
    pd.DataFrame({"<i>x</i>": X, NAME: classes}).to_csv("a.csv", index=False)
    found = cli.json("fit a.csv --l2 0.01 --report r.html --target", NAME)
    events, address = [], Path("r.html").resolve().as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        for kind in ("request", "console", "pageerror"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        page.set_viewport_size({"width": 400, "height": 800})
        page.goto(address)
        assert [event for event in events if not str(event).startswith("data:")] == [address]
        assert page.title() == page.inner_text("h1") == f"{NAME} in a.csv"
        assert page.locator("script, b, i").count() == 0
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        assert page.locator(".counts tr:first-child th").all_inner_texts() == ["", *LABELS]
        counts = np.array(page.locator(".counts td").all_inner_texts(), int).reshape(3, 3)
        text = page.inner_text("main")
    assert counts.sum() == found["test_rows"]
    assert 1 - counts.trace() / counts.sum() == pytest.approx(found["test_metrics"]["zero_one"])
    for shown in ("<i>x</i>", "hold-out", f"{found['gap']:.4g}", "Learning curve", "Risk curves"):
        assert shown in text
    assert "Not available" not in text

"""The page of `optuna-mn export` in headless Chromium, with no network."""

import html
import json
import os
import re
import subprocess
from pathlib import Path

from harness.exports import add, exported, new_study
from harness.processes import need
from optuna.distributions import CategoricalDistribution, FloatDistribution

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --virtual-time-budget=20000 --dump-dom"
)
HOSTILE = [
    "</script><script>window.ran = 1</script><!--<script>",
    "<img src=a.png onerror='window.ran = 1'>",
    "<a href='a.html'>$a^2$</a>",
    "<b>%{x}</b>&amp;",
]
# It goes before the page's own scripts, hovers over a point of each plot, and notes what it sees.
PROBE = """<script>
const problems = [];
addEventListener("error", event => problems.push(event.message || event.target.outerHTML), true);
addEventListener("unhandledrejection", event => problems.push(String(event.reason)));
addEventListener("securitypolicyviolation", event => problems.push(event.blockedURI));
console.error = console.warn = (...words) => problems.push(words.join(" "));
const all = (root, selector) => [...root.querySelectorAll(selector)];
addEventListener("load", () => setTimeout(() => {
  const plots = all(document, "div.plot").map(plot => {
    const curveNumber = plot.data.length - 1;
    Plotly.Fx.hover(plot, [{curveNumber, pointNumber: 0}]);
    const marks = all(plot.querySelector(".cartesianlayer"), "path.point, .point path, .js-line");
    const boxes = marks.map(mark => mark.getBBox());
    return {
      marks: boxes.filter(box => box.width + box.height > 0).length,
      texts: all(plot, "text").map(text => text.textContent),
    };
  });
  const requests = performance.getEntriesByType("resource").map(entry => entry.name);
  const elements = all(document, "img, a:not(.modebar-btn), .plot text [style*=bold]").length;
  const seen = {problems, plots, requests, elements, ran: "ran" in window};
  seen.title = document.querySelector("h1").textContent;
  seen.cells = all(document, "td").map(cell => cell.textContent);
  document.documentElement.textContent = JSON.stringify(seen);
}, 1000));
</script>"""


def seen_in_chromium(page, folder):
    need("chromium")
    (folder / "probed.html").write_text(page.replace("<body>", f"<body>{PROBE}", 1), "utf-8")
    line = ["chromium", *FLAGS.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    line += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
    line.append((folder / "probed.html").as_uri())
    dom = subprocess.run(line, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return json.loads(html.unescape(re.search(r"<html[^>]*>(.*)</html>", dom.stdout, re.S)[1]))


def test_every_plot_draws_with_no_request_and_the_studys_text_stays_text(here):
    script, image, link, bold = HOSTILE
    study = new_study(script)
    study.set_metric_names([link])
    ranges = {link: FloatDistribution(1e-3, 1, log=True), image: CategoricalDistribution(HOSTILE)}
    for n in range(12):
        params = {link: 0.6**n, image: HOSTILE[n % 4]}
        add(study, n, params, ranges=ranges, reports=[n + 1, n], ran=(n, n + 1, 0))
    add(study, failure={"type": image, "message": script}, ran=(0, 1, 1))

    seen = seen_in_chromium(exported(here, "a.html"), Path.cwd())

    assert (seen["problems"], seen["requests"], seen["elements"]) == ([], [], 0)
    assert (seen["ran"], seen["title"]) == (False, script)
    assert set(HOSTILE) <= set(seen["cells"])
    # Curves, values and their best, two parameters, importances, and 4 slots with 13 trials.
    assert [plot["marks"] for plot in seen["plots"]] == [12, 13, 12, 12, 2, 17]
    curves, _, numbers, choices, _, slots = (plot["texts"] for plot in seen["plots"])
    assert (link in curves, link in numbers, image in choices, bold in choices) == (True,) * 4
    assert any(f"{image}: {script}" in text for text in slots)

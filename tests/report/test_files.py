"""report.md and report.html as their readers get them: rendered, and in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from tests.report import runs
from tuner.core.config import Config
from tuner.core.workload import parse_shape
from tuner.jobs.report import finish, report

HOSTILE = '<script>x()</script><img src=x> | `a` **b** [c](d) $\\e$ "&amp;\\|\n# f'
SHOWN = HOSTILE.replace("\n", "\\n")

# Sets each report in frames of two widths, with every fold open, and prints what it finds.
_PROBE = """<body><script>
const found = [];
for (const [name, text] of Object.entries(PAGES)) for (const width of [360, 1400]) {
  const frame = Object.assign(document.createElement("iframe"), {width, height: 800, srcdoc: text});
  frame.onload = () => {
    const page = frame.contentDocument, all = (query) => [...page.querySelectorAll(query)];
    all("details").forEach((fold) => { fold.open = true; });
    const tops = (query) => all(query).map((item) => item.getBoundingClientRect().bottom);
    found.push({
      name, width,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      answerEnds: tops(".answer")[0],
      plots: all("figure svg").map((svg) => [svg.getBBox().width, svg.clientWidth]),
      active: all("script, img, iframe, object, [src], link[rel=stylesheet]").length,
      deadLinks: all("a").filter((a) => !page.querySelector(a.getAttribute("href"))).length,
      text: page.body.textContent,
    });
    document.title = encodeURIComponent(JSON.stringify(found));
  };
  document.body.append(frame);
}
</script>"""


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    return report(runs.write_benchmark(tmp_path_factory.mktemp("benchmark")))


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A run in which every name that a user can choose is markup."""

    def renamed(trial):
        config = Config({HOSTILE if n == "nthreads" else n: v for n, v in trial.config.items()})
        return replace(trial, config=config) if trial.kernel != "torch" else trial

    row = replace(parse_shape("batch=2,heads=8,q_len=1000,head_dim=64"), group=HOSTILE + "\udce9")
    trials, final = runs.shape(row, 10, 40, kernel=HOSTILE)
    wrong = replace(trials[0], status="wrong", config=Config(mode=HOSTILE), reason=HOSTILE)
    final = replace(
        final,
        contenders=tuple(map(renamed, final.contenders)),
        neighbours=tuple(map(renamed, final.neighbours)),
        notes=(HOSTILE,),
    )
    folder = runs.write(
        tmp_path_factory.mktemp("hostile"),
        [row],
        [([*map(renamed, trials), wrong], final)],
        command=f"```\n{HOSTILE}",
        device=replace(runs.H100, name=HOSTILE),
        versions={HOSTILE: HOSTILE},
    )
    return report(folder)


@pytest.fixture(scope="module")
def views(benchmark, hostile, tmp_path_factory):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    folder = tmp_path_factory.mktemp("browser")
    program = report(runs.write_program(folder / "program", {1: 5.0, 2: 7.0, 3: 6.0, 4: 4.0}))
    reports = {"benchmark": benchmark, "hostile": hostile, "program": program}
    pages = json.dumps({name: r.html.read_text("utf-8") for name, r in reports.items()})
    (folder / "probe.html").write_text(_PROBE.replace("PAGES", pages.replace("<", "\\u003c")))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    found = json.loads(unquote(re.findall("<title>(.*?)</title>", dom)[0]))
    assert len(found) == 6
    return found


def test_the_page_fits_a_phone_and_a_desk_with_the_answer_in_sight(views):
    for view in views:
        assert view["overflow"] == 0 and view["answerEnds"] < 800, (view["name"], view["width"])
        assert view["deadLinks"] == 0


def test_the_browser_draws_every_plot(views):
    for view in views:
        assert len(view["plots"]) == (2 if view["name"] == "program" else 5)
        assert all(drawn > 200 and 300 < shown < 700 for drawn, shown in view["plots"])


def test_a_users_names_stay_text_in_the_browser(views):
    assert all(view["active"] == 0 for view in views)
    text = next(view["text"] for view in views if view["name"] == "hostile")
    assert text.count(SHOWN) >= 10


def test_a_users_names_stay_text_in_markdown(hostile):
    page = MarkdownIt("commonmark").enable("table").render(hostile.markdown.read_text("utf-8"))
    assert not re.search("<(script|img|a|em)[ >]|<strong>b<", page)
    assert page.count("<h1>") == 1
    assert html.unescape(page).count(SHOWN) >= 10
    for table in re.findall("<table>.*?</table>", page, re.S):
        assert all(cell.count("<code>") == cell.count("</code>") for cell in table.split("<td"))


def test_48_shapes_fit_a_pull_request_and_a_repository(benchmark):
    text, page = benchmark.markdown.read_text("utf-8"), benchmark.html.read_text("utf-8")
    assert len(text) < 65_536 and len(page) < 400_000
    assert "\n| 48 | " in text.partition("<details>")[0]
    assert "://" not in page  # nothing to fetch


def test_the_command_rebuilds_the_same_bytes_elsewhere_without_pytorch(hostile, tmp_path):
    copy = shutil.copytree(hostile.html.parent, tmp_path / "moved", ignore=lambda *_: ["report.md"])
    (copy / "report.html").unlink()
    script = "import sys; sys.modules['torch'] = None; from tuner.cli.main import main; main()"
    environment = os.environ | {"LC_ALL": "C", "TZ": "Asia/Tokyo", "PYTHONHASHSEED": "5"}
    command = [sys.executable, "-c", script, "report", copy, "--json"]
    done = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert json.loads(done.stdout)["markdown"] == str(copy / "report.md")
    assert (copy / "report.md").read_bytes() == hostile.markdown.read_bytes()
    assert (copy / "report.html").read_bytes() == hostile.html.read_bytes()


def test_a_page_that_cannot_be_written_costs_only_the_page(tmp_path):
    (runs.write_program(tmp_path, {1: 5.0}) / "report.html").mkdir()
    warnings = []
    finish(tmp_path, warnings.append)
    assert len(warnings) == 1 and f"python -m tuner report {tmp_path}" in warnings[0]
    assert "## Result" in (tmp_path / "report.md").read_text("utf-8")

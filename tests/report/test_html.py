"""Each report as a browser shows it."""

import copy
import re
import tomllib

import pytest

import kerbitat
from kerbitat.cli import run
from kerbitat.measure.bench.results import Benchmark, Check, Timing
from kerbitat.report.html import bench
from tests.browser import CHROMIUM, open_tab
from tests.made import AWKWARD, EXAMPLES, JOB, MARKUP, profile_of, saved

RESNET = EXAMPLES / "resnet50.kerbitat"
SECTIONS = {
    "predict": ["Time for one step", "Cost of", "Memory", "Why", "Roofline", "The predicted timeline", "By op"],
    "compare": ["The step", "Op by op"],
    "kernels": ["Where the time goes", "Roofline", "All kernels"],
    "bench": ["Time for one call", "Roofline", "Checklist"],
    "estimate": ["Where the time goes", "Memory", "The pipeline", "Scaling", "Roofline"],
    "search": ["The best layouts", "Memory", "The pipeline", "Scaling"],
    "serving": ["The deployments", "Speed against cost", "Where the time goes", "How to run it", "Ruled out"],
}
CONTRAST = """(() => {
  const light = (css) => css.match(/[\\d.]+/g).slice(0, 3).map((v) => (v / 255) ** 2.2)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
  const paper = light(getComputedStyle(document.querySelector(".section")).backgroundColor);
  const texts = [...document.querySelectorAll("h1, .card *, th, td, figcaption")];
  const inks = texts.map((element) => light(getComputedStyle(element).color));
  return [paper, Math.min(...inks.map((ink) => Math.max(ink / paper, paper / ink)))];
})()"""


def benchmark(names):
    rates = {"tflops": 0.4, "bandwidth_gb_s": 2e3, "peak_tflops": 67.0, "peak_bandwidth_gb_s": 3350.0}
    results = [
        Timing(name=name, shape=shape, median_ms=ms, q1_ms=0.99 * ms, q3_ms=1.01 * ms, bound="bandwidth", **rates)
        for shape in ("1024", "4096")
        for ms, name in enumerate(names, 1)
    ]
    results[0].checks = [Check("Result", "passed", names[0])]
    results.append(Timing(name="broken", error=names[0], checks=[Check("Ran", "failed", names[0])]))
    return Benchmark(
        median_ms=1, gpu="H100 SXM", cache="cold", cuda_graphs=False, passed=False, results=results, warnings=[*names]
    )


def write_report(path, *arguments):
    assert run([*map(str, arguments), "--json", "--html", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def tab():
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with open_tab() as opened:
        yield opened


@pytest.fixture(scope="module", params=SECTIONS)
def report(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("report")
    path = folder / f"{kind}.html"
    if kind == "bench":
        path.write_text(bench.page(benchmark(["ours", "theirs"])).document(), "utf-8")
        return path
    (folder / "job.toml").write_text(JOB)
    sources = {"predict": [RESNET], "kernels": [RESNET], "compare": [RESNET, RESNET]}
    sources["serving"] = [EXAMPLES / "jobs/serve-llama3-70b.toml", "--to", "B200,H200,T4"]
    return write_report(path, kind, *sources.get(kind, [folder / "job.toml"]))


@pytest.mark.parametrize(("width", "dark"), [(1200, False), (360, True)], ids=["desktop", "dark phone"])
def test_a_report_opens_offline_with_its_answer_and_can_be_read(report, width, dark, tab):
    tab.open(report, width, dark)
    assert tab.complaints() == []
    assert tab.requests() == [report.as_uri()]
    assert tab.evaluate("document.querySelector('h1').getBoundingClientRect().bottom") < 300
    assert re.search(r"\d", tab.evaluate("document.querySelector('header').innerText"))
    headings = tab.evaluate("[...document.querySelectorAll('h2, h3')].map((h) => h.innerText).join('|')")
    assert [title for title in SECTIONS[report.stem] if title not in headings] == []
    assert not re.search(r"\b(None|nan|inf)\b(?! failed)", tab.evaluate("document.body.innerText"))
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    paper, contrast = tab.evaluate(CONTRAST)
    assert (paper < 0.5) == dark
    assert contrast > 4.5


def test_the_browser_notices_an_error_and_a_request(tab, tmp_path):
    (tmp_path / "bad.html").write_text("<img src='missing.png'><script>undefined.x</script>")
    tab.open(tmp_path / "bad.html")
    assert tab.complaints()
    assert (tmp_path / "missing.png").as_uri() in tab.requests()


def test_a_column_sorts_by_its_numbers_with_the_missing_last(tab, tmp_path):
    tab.open(write_report(tmp_path / "r.html", "predict", RESNET))
    click = """(() => {
      const heading = [...document.querySelectorAll("th")].find((th) => th.innerText.startsWith("Cost"));
      heading.querySelector("button").click();
      return [...heading.closest("table").tBodies[0].rows].map((row) => row.cells[heading.cellIndex].innerText);
    })()"""
    for descending in (False, True):
        cells = tab.evaluate(click)
        costs = [float(cell[1:]) for cell in cells if cell != "–"]
        assert costs == sorted(costs, reverse=descending)
        assert set(cells[len(costs) :]) == {"–"}


@pytest.mark.parametrize("kind", ["predict", "kernels", "compare", "bench", "notebook"])
def test_markup_in_names_stays_text(kind, tab, tmp_path):
    profile, path = profile_of(AWKWARD, name=MARKUP, warnings=AWKWARD), tmp_path / "r.html"
    if kind == "bench":
        path.write_text(bench.page(benchmark(AWKWARD)).document(), "utf-8")
    elif kind == "notebook":  # which has no content policy to fall back on
        path.write_text(kerbitat.predict(profile, "L4")._repr_html_(), "utf-8")
    else:
        write_report(path, kind, *[saved(profile, tmp_path)] * (2 if kind == "compare" else 1))
    tab.open(path)
    assert (tab.complaints(), tab.requests()) == ([], [path.as_uri()])
    assert tab.evaluate("document.querySelectorAll('img, script').length") == (kind != "notebook")
    text = tab.evaluate("document.body.textContent")
    assert MARKUP in text
    assert "{{ 7*7 }}" in text
    assert "\u202e" not in text


def test_a_report_on_100000_kernels_stays_under_2_mb(tmp_path):
    """With more distinct names than a table shows, each longer than a cell holds and as costly to escape as can be."""
    names = [f"kernel{index}" + "<&>" * 300 for index in range(500)]
    path = saved(profile_of(names * 200, kernel_us=20.0), tmp_path)
    for arguments in (["predict", path, "--to", "L4"], ["kernels", path]):
        assert write_report(tmp_path / "r.html", *arguments).stat().st_size < 2e6


def test_results_show_themselves_in_a_notebook():
    profile, job = kerbitat.load(RESNET), tomllib.loads(JOB)
    predictions = kerbitat.predict_all(profile, ["L4", "H200"])
    results = {
        "The H200 SXM is fastest": predictions,
        "The L4 takes": predictions[0],
        "The H200 SXM takes": copy.copy(predictions[1]),
        "takes most time": predictions[0].breakdown(),
        "Fastest: H200 SXM": kerbitat.choose(predictions, steps=1000),
        "The prediction for the H100 SXM": kerbitat.compare(profile, profile),
        "kernels take": kerbitat.inspect_kernels(profile),
        "ours is fastest": benchmark(["ours", "theirs"]),
        "A step takes": kerbitat.estimate(job),
        "The best layout": kerbitat.search(job, top=3),
        "32 × H100 SXM is fastest": kerbitat.sweep(job, counts=[16, 32]),
    }
    for answer, result in results.items():
        html = result._repr_html_()
        assert answer in re.search("<h1>(.*)</h1>", html)[1]
        assert "<script" not in html
    predictions.clear()
    assert predictions._repr_html_() is None


def test_a_notebooks_own_page_keeps_its_style(tab, tmp_path):
    own = "<h1>own</h1><p>own</p><table><tr><td>own</td></tr></table>"
    styles = []
    for html in (own, own + kerbitat.predict(kerbitat.load(RESNET), "L4")._repr_html_()):
        (tmp_path / "cell.html").write_text(html, "utf-8")
        tab.open(tmp_path / "cell.html")
        looks = "(s) => [s.font, s.color, s.margin, s.padding, s.backgroundColor]"
        elements = "['body', 'h1', 'p', 'td'].map((name) => getComputedStyle(document.querySelector(name)))"
        styles.append(tab.evaluate(f"{elements}.map({looks})"))
    assert styles[0] == styles[1]

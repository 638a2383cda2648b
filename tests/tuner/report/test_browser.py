"""The page, as headless Chromium shows it."""

import pytest

from registry import Registry, Workload
from registry.analysis.roofline import Roofline
from registry.exchange import import_records
from registry.store import Trial
from scripts import report_picture
from tests.registry.exchange.logs import ansor
from tests.registry.store.support import AVX2, dense, tiled
from tests.tuner.report.support import CAUSE, SCRIPT, copies, fill, search
from tuner.report.text import gflops

VIEWS = "workloads", "families", "failures", "history"


@pytest.fixture
def filled(page, db):
    fill(db)
    page.open(db)
    return page


def test_it_opens_on_the_largest_gain_with_its_curve_and_loop_nest(filled, db):
    assert filled.names == ["ffn", SCRIPT, "ffn", "softmax", "stuck"]
    assert filled.all("#summary strong") == ["5", "1.86×", "14"]
    assert filled.all("#detail dd")[:3] == ["1.00 ms", "4.00 ms", "4.00×"]
    assert filled.all("#detail pre .line") == str(db.best(dense(), AVX2).schedule).splitlines()
    assert len(filled.all(".curve .trial")) == 4
    assert filled.all(".curve .failed") == ["Trial 3: failed"]
    heights = filled.all(".curve .best", "e.y2.baseVal.value")
    assert heights == sorted(heights)
    assert heights[0] == filled.all(".curve .default", "e.y1.baseVal.value")[0] < heights[-1]


def test_stored_markup_stays_text_in_every_view(filled):
    filled.enter("#search", "<script>")
    assert filled.all("#detail h2") == [SCRIPT]
    assert CAUSE in filled.text("#detail")
    assert "dense(f32[n,32], const.f32[16,32])" in filled.view("families")
    assert all(text in filled.view("failures") for text in (CAUSE, SCRIPT))
    assert filled.all("script, img", "e.tagName") == ["SCRIPT", "SCRIPT"]
    assert filled.evaluate("'hit' in window") is False


def test_columns_sort_both_ways_and_targets_are_never_ranked_together(filled):
    filled.click("[data-focus=seconds]")
    times = "#table td:nth-child(2)"
    assert filled.all(times) == ["5.00 µs", "10.0 µs", "1.00 ms", "none works", "200 µs"]
    filled.click("[data-focus=seconds]")
    assert filled.all(times) == ["1.00 ms", "10.0 µs", "5.00 µs", "none works", "200 µs"]
    filled.click("[data-focus=name]")
    assert filled.names == [SCRIPT, "ffn", "ffn", "softmax", "stuck"]


def test_filters_combine_and_reach_the_summary(filled):
    filled.enter("#search", "DENSE f32[64,")
    assert filled.names == ["ffn", "ffn"]
    filled.enter("#target", "1")
    assert filled.all("#summary strong") == ["1", "1.50×", "2"]
    filled.enter("#state", "failures")
    assert all(
        filled.view(view) == "Nothing matches the filter." for view in ("families", "failures")
    )
    filled.enter("#target", "")
    filled.enter("#search", "")
    filled.enter("#state", "unserved")
    filled.view("workloads")
    assert filled.names == ["stuck"]


def test_sizes_failures_and_arrow_keys_lead_to_their_workload(filled):
    assert "n = 8, 64" in filled.view("families")
    filled.click(".size.unserved")
    assert filled.all("#workloads:not([hidden]) h2") == ["stuck"]
    filled.press("ArrowUp")
    assert filled.all("#detail h2") == ["softmax"]
    filled.view("failures")
    assert filled.all("#failures td:first-child") == ["3", "1"]
    filled.click("#failures tr:last-child .link")
    assert filled.all("#detail h2") == [SCRIPT]


@pytest.mark.parametrize("dark", [False, True])
def test_it_follows_the_systems_theme_until_the_button_is_pressed(page, db, dark):
    def is_dark():
        [(paper, ink)] = page.all(
            "body",
            "['backgroundColor', 'color'].map((c) => +getComputedStyle(e)[c].match(/\\d+/))",
        )
        assert abs(paper - ink) > 180
        return paper < ink

    page.open(db, dark=dark)
    assert is_dark() == dark
    page.click("#theme")
    assert is_dark() != dark


@pytest.mark.parametrize("width", [360, 1280])
def test_long_text_never_widens_the_page(page, db, width):
    fill(db)
    search(db, dense(3, "w" * 200), [1.0, "e" * 3000, 1e-9])
    page.open(db, width=width)
    for view in VIEWS:
        page.view(view)
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_an_empty_registry_says_what_to_do(page, db):
    page.open(db)
    assert all("Add some with tunebook tune" in page.view(view) for view in VIEWS)


def test_failures_alone(page, db):
    for rows in range(1, 6):
        search(db, dense(rows), ["hung"] if rows > 1 else ["other"])
    page.open(db)
    assert "5 with nothing that works" in page.text("#summary")
    assert "none works" in page.view("families")
    page.view("failures")
    page.click("#failures tr:first-child .link:last-child")
    assert len(page.names) == 4


def test_tvms_records_and_an_untimed_pin(page, db, tmp_path):
    log = tmp_path / "ansor.json"
    log.write_text("\n".join([ansor([0.2]), ansor([1e10], error_no=6), ansor([0.1])]))
    import_records(db, log)
    page.open(db)
    assert page.all("#table td")[1:] == ["100 ms", "–", "–", "–", "3", "1"]
    assert "TVM auto_scheduler" in page.text("#detail")
    assert page.view("families") == "Only tunebook's own workloads have families."
    db.commit_manual([Workload.parse("f32[()] + f32[()]", "by hand")], lambda task, sch: True, AVX2)
    page.open(db)
    page.enter("#state", "pinned")
    assert page.all("#table td")[1:] == ["not timed", "–", "–", "–", "0", "0"]
    assert "elementwise" in page.view("families")


def test_five_thousand_workloads_are_shown_a_page_at_a_time(page, db):
    page.show(copies(db, 5000))
    assert page.names[0] == "layer 4999"
    page.click("[data-focus=Last]")
    assert page.names[-1] == "layer 0"
    assert "n = 1–5000" in page.view("families")
    assert "All 5,000 workloads" in page.view("failures")
    assert page.evaluate("document.querySelectorAll('*').length") < 3000
    page.view("workloads")
    page.enter("#search", "layer 4321 ")
    assert "layer 4321" in page.names


def test_the_url_holds_the_selection_and_back_returns_to_it(filled):
    for text in ("s", "so", "soft"):
        filled.enter("#search", text)
    filled.view("families")
    filled.back()
    assert filled.all("#workloads:not([hidden]) .name") == ["softmax"]
    filled.back()
    assert len(filled.names) == 5 and filled.all("#search", "e.value") == [""]
    filled.enter("#target", "0")
    filled.click("#table tbody tr:last-child")
    filled.browser.events.clear()
    filled.browser.call("Page.reload")
    while not filled.browser.seen("Page.loadEventFired"):
        filled.browser.call("Runtime.evaluate", expression="0")
    assert (len(filled.names), filled.all("#detail h2")) == (4, ["stuck"])


def test_figures_are_those_of_list_and_ids_are_found_whole(page, db):
    # Rounded to four digits first, this time would end in another.
    (record,) = search(db, dense(64, "ffn"), [1.23499e-6])
    search(db, dense(8, "other"), [1.0], compiler="2")
    page.open(db)
    for words in (record.id, record.run, f"{record.workload_hash} haswell tunebook"):
        page.enter("#search", words)
        assert page.all("#table td")[:3] == ["ffn", "1.23 µs", f"{gflops(record):,.1f}"]
    page.click(".copy")
    shown = "new Promise((done) => setTimeout(done, 200))"
    page.browser.call("Runtime.evaluate", expression=shown, awaitPromise=True)
    assert page.text(".copy") == "Copied" or page.text("#detail pre") == record.schedule.to_python()


def test_filtered_failures_show_their_own_messages_whole(page, db):
    search(db, dense(1, "first"), ["after 1 s: " + "x" * 900])
    search(db, dense(2, "second"), ["after 2 s: " + "x" * 900])
    page.open(db)
    page.enter("#search", "second")
    page.view("failures")
    assert page.all("#failures .message") == ["after 2 s: " + "x" * 900]


def test_history_and_the_roofline(page, db):
    roofline = Roofline(dense().flops / 1e-6, ((1 << 20, 1e15),))
    run = db.start_run(AVX2, compiler="1", note=SCRIPT, roofline=roofline.to_json())
    db.commit_trials(run, [Trial(tiled(2), 4e-6)])
    db.tag("v1")
    page.open(db)
    assert page.all("#table td")[4] == "25%" and SCRIPT in page.text("#detail")
    page.all("[role=tab]", "e.dataset.view === 'failures' && e.focus()")
    page.press("ArrowRight")
    assert page.all("#history:not([hidden]) td:nth-child(4)") == ["tag v1", f"run {AVX2}"]
    page.enter("#search", "v1")
    assert page.all("#history td:nth-child(4)") == ["tag v1"]


def test_the_picture_script_draws_a_png_of_the_size_asked(browser, tmp_path):
    with Registry(tmp_path / "records.db") as db:
        fill(db)
    picture = tmp_path / "report.png"
    report_picture.main([db.location, "-o", str(picture), "--select", SCRIPT, "--width", "1000"])
    header = picture.read_bytes()[:24]
    assert header.startswith(b"\x89PNG")
    assert (int.from_bytes(header[16:20]), int.from_bytes(header[20:])) == (1000, 800)

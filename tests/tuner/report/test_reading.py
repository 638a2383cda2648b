"""A reader follows links, traces records and failures, and moves about by the keyboard."""

from registry.store.commits import outcome
from registry.workload.custom import CustomWorkload
from tests.registry.store.support import AVX2, AVX512, dense
from tests.tuner.report.support import BERT, SCRIPT, copies, fill, fill_plans, plan, search


def test_a_records_figures_agree_with_its_gain(page, db):
    default, best = search(db, dense(), [4e-3, 1e-3])
    db.retime(default, seconds=9e-3, score=3e-3)
    db.retime(best, seconds=4e-3, score=2e-3)
    page.open(db)
    assert page.all("#detail dl div")[:3] == ["Best4.00 ms", "Default6.00 ms", "Gain1.50×"]
    assert "3.00 ms for the default, and 2.00 ms for this record" in page.text(".scores")


def test_a_link_brings_its_record_into_view_and_the_lists_fit_a_phone(page, db):
    data = copies(db, 120)
    data["log"][0]["note"] = "a note of several words"
    page.show(data, width=380)
    page.visit(row=f"{30:032x} {AVX2}")
    assert page.all("#detail h2") == ["layer 30"] and page.is_in_view("#detail h2")
    for view, cell in (("failures", 3), ("history", 5)):
        page.view(view)
        [box] = page.all(f"#{view} td:nth-child({cell})", "e.getBoundingClientRect().toJSON()")
        assert box["width"] > 300 and box["right"] < 380


def test_a_link_to_what_is_gone_says_so_and_shows_nothing_else(page, db, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_USER", "ada")
    fill(db)
    db.delete(dense(), note="obsolete")
    page.open(db)
    page.visit(row=f"{dense().hash} {AVX2}", target="cuda", state="cause-0")
    notice = page.text("#notice:not([hidden])")
    assert f"no workload {dense().hash[:12]} on {AVX2}. It was deleted by ada@" in notice
    assert all(words in notice for words in ("obsolete", "no target cuda", "state or cause"))
    assert page.all("#detail:not([hidden]), [aria-current=true]") == []
    page.click("#table tbody tr:last-child")
    assert page.all("#detail h2") == ["stuck"] and "no workload" not in page.text("#notice")


def test_failures_give_their_range_their_parameters_and_are_found_by_search(page, db):
    search(
        db, dense(1, "a"), [f"one call took {n} s; the limit is 2 s" for n in (3, 10, 2.5, 9, 4)]
    )
    search(db, dense(2, "b"), ["one call took 12 s; the limit is 2 s"])
    kernel, stored = CustomWorkload.of("scale", "1", "x"), db.configurations
    run = stored.start_run(AVX2, "1", None, None)
    for block, status in ((16, "ok"), (64, "crash"), (128, "crash")):
        stored.commit(kernel, AVX2, {"block": block}, outcome(status, 1.0, None, None), run=run)
    page.open(db)
    assert [text[9:] for text in page.all("#detail .failure code")] == [
        '{"block":64}',
        '{"block":128}',
    ]
    page.click("#table tbody tr:nth-child(2)")
    assert "5 × timeout one call took 2.5–10 s; the limit is 2 s" in page.text("#detail")
    page.view("failures")
    page.enter("#search", "timeout")
    assert page.all("#failures .message") == ["one call took 2.5–12 s; the limit is 2 s"]
    page.enter("#search", '"block":128')
    assert page.all("#failures .bad") == ["crash"]


def test_a_pin_names_who_made_it_and_historys_ids_find_its_record(page, db, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_USER", "nightly")
    slow, fast = search(db, dense(64, "ffn"), [4e-3, 1e-3])
    search(db, dense(8, "other"), [9e-3, 1e-3])
    monkeypatch.setenv("TUNEBOOK_USER", "ada")
    db.pin(fast, note="a mistake")
    db.pin(db.retime(slow, seconds=5e-3, run=slow.run), note="steadier")
    page.open(db)
    page.view("history")
    said = page.all("#history td:nth-child(4)")[:2]
    assert said == [f"pin {x.id[:8]} of ffn" for x in (slow, fast)]
    ids = page.all("#history code")[:2]
    page.view("workloads")
    for words in (slow.id[:8], fast.id[:8], *ids):
        page.enter("#search", words)
        assert page.all("#detail h2") == ["ffn"] and len(page.names) == 1
    pinning = page.text(".pinning")
    assert pinning.startswith("Pinned by ada@") and pinning.endswith(" UTC: steadier")
    assert f"From run {slow.run[:8]} by nightly@" in page.text("#detail")


def test_a_table_is_one_tab_stop_and_the_focus_follows_the_selection(page, db):
    page.show(copies(db, 120))
    page.all("#state", "e.focus()")
    page.press("Tab")
    assert page.focused == "layer 119"
    page.press("ArrowDown", "PageDown")
    assert page.focused == page.text("#detail h2") == "layer 68"
    page.press("Tab", "Tab")
    assert page.focused == "Copy as Python"
    page.all("#table tbody tr:nth-child(9) button", "e.focus()")
    page.press("ArrowUp")
    assert page.focused == page.text("#detail h2") == "layer 62"
    page.press("ArrowLeft")
    assert page.focused == "Failed"
    page.view("families")
    assert page.all("#families [tabindex='0']") == ["layer 0"]


def test_sorting_keeps_the_selection_and_back_keeps_the_page(page, db):
    page.show(copies(db, 120))
    page.click("#table tbody tr:nth-child(3)")
    page.click("[data-focus=name]")
    assert (page.names[0], page.text("#detail h2")) == ("layer 0", "layer 117")
    page.click("[data-focus=Next]")
    assert "layer 0layer 1layer 2and 117 more" in page.view("families")
    page.back()
    assert (page.names[0], page.text("#detail h2")) == ("layer 50", "layer 117")
    page.back()
    assert page.names[0] == "layer 0"


def test_it_leads_with_a_models_times_and_a_point_shows_that_plans_layers(page, db):
    fill(db)
    fill_plans(db)
    plan(db, "float32", 0, 10e-3, target=AVX512)
    page.open(db)
    assert page.all("#models:not([hidden]) #model-table td")[1:7] == [
        *("16.0 ms", "12.0 ms", "1.33×"),
        *("4.00 ms", "4.00×", "0.03"),
    ]
    assert page.all("#layers td") == [
        *("up.0", "float32", "4.50 ms", "37.5%"),
        *("up.1", "float32", "4.50 ms", "37.5%"),
        *(SCRIPT, "float32", "3.00 ms", "25.0%"),
    ]
    assert page.all("#frontier tbody tr") == [
        "no loss12.0 ms1.33×",
        "0.004238.00 ms2.00×",
        "0.034.00 ms4.00×",
    ]
    for axis in ("cx", "cy"):  # More error is to the right, and less time further down.
        first, second, third = page.all(".point", f"e.{axis}.baseVal.value")
        assert first < second < third
    page.click(".point:last-of-type")
    assert page.all("#layers td")[:3] == ["up.0", "int8", "1.50 ms"]
    page.press("ArrowLeft")
    assert page.all("#layers .legend > span") == ["float32 1 layer, 25%", "int16 2 layers, 75%"]
    assert "max_error=0.0043" in page.text("#frontier") and page.focused == "0.00423: 8.00 ms"
    page.click("#layers tr:nth-child(2) .link")
    assert page.all("#workloads:not([hidden]) h2") == ["ffn"]
    assert page.all("#detail .usage") == ["2 layers of bert, and 75.0% of its time"]
    page.enter("#search", "bert")
    assert page.names == ["ffn", "ffn"]
    assert page.all("#summary strong") == ["1.33×", "1.60×", "2", "7"]
    assert page.evaluate("'hit' in window") is False


def test_a_pinned_plan_that_was_never_measured_and_links_to_plans(page, db):
    *_, beaten = fill_plans(db)
    pin = plan(db, "int4", None, None, manual=True, note="by ear")
    page.open(db, width=380)
    page.visit(model=f"{BERT.hash} {AVX2}", plan=pin.id)
    assert page.all("#frontier [aria-current=true]") == ["not measuredpinnednot timed–"]
    assert page.text(".pinning").endswith("UTC: by ear") and len(page.all(".point")) == 3
    assert page.all("#model-table td")[2:4] == ["12.0 ms", "1.33×"]
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    page.view("history")
    page.click("#history tr:first-child .link")
    assert page.all("#models:not([hidden]) #frontier h2") == ["bert"]
    for address, words in (({"plan": beaten.id}, "no longer"), ({"model": "ef"}, "no model ef")):
        page.evaluate(f"go({address})")
        assert words in page.text("#notice") and page.all("#model:not([hidden])") == []

"""A reader follows links, traces records and failures, and moves about by the keyboard."""

from registry.store.commits import outcome
from registry.workload.custom import CustomWorkload
from tests.registry.store.support import AVX2, dense
from tests.tuner.report.support import copies, fill, search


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

// The report's views, and the filter that they share.

const { rows, targets, families, causes, log, ...about } = JSON.parse(byId("data").textContent);
const PAGE = 50;
const GAIN = 1.05; // A smaller lead may be noise.
const STATES = {
  "": () => true,
  faster: (row) => row.speedup >= GAIN,
  level: (row) => row.speedup < GAIN,
  pinned: (row) => row.pinned,
  failures: (row) => row.failed > 0,
  unserved: (row) => !row.record,
};
const COLUMNS = [
  { key: "name", title: "Workload", rising: true, cell: nameCell },
  { key: "seconds", title: "Time", rising: true, byTarget: true, cell: timeCell },
  {
    key: "gflops", title: "GFLOP/s", byTarget: true,
    cell: (row) => row.rate ?? NOTHING,
  },
  { key: "speedup", title: "Against default", cell: speedupCell },
  { key: "roofline", title: "Of roofline", cell: (row) => share(row.roofline) },
  { key: "trials", title: "Trials", cell: (row) => whole(row.trials) },
  {
    key: "failed", title: "Failed",
    cell: (row) => html("span", { class: row.failed ? "bad" : "muted" }, whole(row.failed)),
  },
];
const VIEWS = {
  workloads: drawWorkloads, families: drawFamilies, failures: drawFailures, history: drawHistory,
};
const collator = new Intl.Collator("en", { numeric: true });
const topSpeedup = largest(rows.map((row) => row.speedup ?? 0), 2);
const state = { view: "workloads", column: COLUMNS[3], rising: false, page: 0, shown: [] };

const searched = () => byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);

function update() {
  const words = searched();
  const [target, matches] = [byId("target").value, STATES[byId("state").value]];
  for (const row of rows) {
    row.shown = (target === "" || row.target === +target) && Boolean(matches(row))
      && words.every((word) => row.text.includes(word));
  }
  state.shown = rows.filter((row) => row.shown).sort(compare);
  if (!state.selected?.shown) state.selected = state.shown[0];
  state.page = Math.floor(Math.max(state.shown.indexOf(state.selected), 0) / PAGE);
  drawSummary();
  drawView();
}

// Missing values come last either way, and times of different targets are never ranked together.
function compare(a, b) {
  const { key, byTarget } = state.column;
  if (byTarget && a.target !== b.target) return a.target - b.target;
  const [x, y] = key === "name" ? [a.order, b.order] : [a[key], b[key]];
  if (x == null || y == null) return (x == null) - (y == null) || a.order - b.order;
  return (state.rising ? x - y : y - x) || a.order - b.order;
}

function drawView() {
  for (const tab of document.querySelectorAll("[role=tab]")) {
    const current = tab.dataset.view === state.view;
    tab.setAttribute("aria-selected", current);
    byId(tab.dataset.view).hidden = !current;
  }
  VIEWS[state.view]();
}

function drawSummary() {
  const { shown } = state;
  const speedups = shown.map((row) => row.speedup).filter(Boolean);
  const mean = speedups.length ? Math.exp(total(speedups, Math.log) / speedups.length) : null;
  const [trials, failed] = ["trials", "failed"].map((key) => total(shown, (row) => row[key]));
  const unserved = shown.filter(STATES.unserved).length;
  const tile = (title, value, remark) => html("div", { class: "card" },
    html("div", { class: "label" }, title), html("strong", {}, value),
    html("div", { class: "muted" }, remark));
  const machines = `on ${count(new Set(shown.map((row) => row.target)).size, "target")}`;
  show(byId("summary"),
    tile("Workloads", whole(shown.length), [
      shown.length < rows.length && `of ${whole(rows.length)}, `, machines,
      unserved > 0 && html("div", { class: "bad" }, `${whole(unserved)} with nothing that works`),
    ]),
    tile("Speed against the default", times(mean),
      mean ? `geometric mean of ${whole(speedups.length)}` : "no default was measured"),
    tile("Trials", whole(trials), failed ? `${whole(failed)} failed` : "none failed"),
    mean && html("div", { class: "card wide" },
      html("div", { class: "label" }, "Workloads, counted by their gain over the default"), histogram(speedups)));
}

function nothing(otherwise) {
  const text = !rows.length ? (about.filtered ? "No record matches what this report was asked for."
    : "There are no records yet. Add some with `tunebook tune`.")
    : state.shown.length ? otherwise : "Nothing matches the filter.";
  return html("p", { class: "empty" }, prose(text));
}

function prose(text) {
  return text.split("`").map((part, i) => (i % 2 ? html("code", {}, part) : part));
}

function nameCell(row) {
  return [
    button({ class: "plain name", title: row.name, "data-focus": `row${row.order}` },
      row.pinned && html("span", { class: "tag muted" }, "pinned"), row.name),
    targets.length > 1 && html("small", {}, targets[row.target]),
  ];
}

function timeCell(row) {
  if (!row.record) return html("span", { class: "bad" }, "none works");
  return row.seconds ? row.time : html("span", { class: "muted" }, "not timed");
}

function speedupCell(row) {
  const bar = html("span");
  bar.style.width = percent(Math.max(0, Math.log(row.speedup ?? 1) / Math.log(topSpeedup)));
  return [times(row.speedup), html("span", { class: "meter" }, bar)];
}

function heading(column) {
  const sorted = column === state.column;
  const click = () => keepingFocus(byId("table"), () => {
    go({ sort: column.key, reversed: sorted && !addressed().reversed && "1", row: "" });
  });
  return html("th", { "aria-sort": sorted && (state.rising ? "ascending" : "descending") },
    button({ class: "plain", "data-focus": column.key, click }, column.title));
}

function drawWorkloads() {
  const { shown, page, selected } = state;
  const turn = (page) => keepingFocus(byId("table"), () => {
    state.page = page;
    drawWorkloads();
    toTop(byId("table"));
  });
  const line = (row) => html("tr",
    { "aria-current": row === selected, click: () => select(row), keydown: step },
    COLUMNS.map((column) => html("td", {}, column.cell(row))));
  show(byId("table"), !shown.length ? nothing() : [
    html("div", { class: "scroll" }, html("table", {},
      html("thead", {}, html("tr", {}, COLUMNS.map(heading))),
      html("tbody", {}, shown.slice(page * PAGE, (page + 1) * PAGE).map(line)))),
    pager(shown.length, PAGE, page, turn),
  ]);
  byId("detail").hidden = !selected;
  if (selected && selected !== state.detailed) {
    show(byId("detail"), detail(selected)).scrollTop = 0;
    state.detailed = selected;
  }
}

function step(event) {
  const place = state.shown.indexOf(state.selected);
  const to = { ArrowDown: place + 1, ArrowUp: place - 1, Home: 0, End: state.shown.length - 1 };
  const row = state.shown[to[event.key]];
  if (!row) return;
  event.preventDefault();
  select(row, "stepping");
}

function select(row, streak = null) {
  go({ row: keyOf(row), view: "" }, streak);
  byId("table").querySelector("[aria-current=true] button").focus();
  const isBelow = getComputedStyle(byId("detail")).position === "static";
  if (isBelow && !streak) byId("detail").scrollIntoView();
}

function detail(row) {
  const fact = (name, value) => value !== NOTHING
    && html("div", {}, html("dt", {}, name), html("dd", {}, value));
  const record = row.record && `record ${row.record}`;
  const origin = [targets[row.target], record, row.origin].filter(Boolean);
  const run = log.find((entry) => entry.id === row.run);
  return [
    html("h2", {}, row.name),
    row.spec !== row.name && html("code", {}, row.spec),
    html("p", { class: "muted" }, origin.join(" · ")),
    run && html("p", { class: "muted" },
      [`run ${run.id.slice(0, 8)}`, run.who, run.note].filter(Boolean).join(" · ")),
    html("dl", {},
      fact(row.pinned ? "Pinned" : "Best", timeCell(row)),
      fact("Default's score", duration(row.default)),
      fact("Gain", times(row.speedup)),
      fact("Stored score", row.score ?? NOTHING),
      fact("GFLOP/s", COLUMNS[2].cell(row)),
      fact("Of roofline", share(row.roofline)),
      fact("Trials", whole(row.trials)),
      fact("Updated", html("span", { title: `${row.updated} UTC` }, row.updated.slice(0, 10)))),
    row.note && html("p", {}, prose(row.note)),
    row.trials > 1 && row.steps.length > 0
      && [html("h3", {}, "Scores, scaled so that the served record's reads as its time"), tuningCurve(row)],
    row.loops && [html("h3", {}, "Schedule", copier(row.python)), loopNest(row.loops)],
    row.failed > 0 && html("h3", {}, "Failures"),
    row.causes.map(([number, status, error]) => html("p", {},
      html("span", { class: "bad" }, `${whole(number)} × ${status} `), error)),
  ];
}

// Where the browser refuses the clipboard, the text is shown and selected instead.
function copier(text) {
  const click = ({ target }) => (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(
    () => show(target, "Copied"),
    () => getSelection().selectAllChildren(show(byId("detail").querySelector("pre"), text)));
  return button({ class: "plain link copy", click }, "Copy as Python");
}

function offerThemes() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement.dataset;
  const isDark = () => (root.theme ? root.theme === "dark" : system.matches);
  const relabel = () => show(byId("theme"), isDark() ? "Light" : "Dark");
  byId("theme").addEventListener("click", () => {
    root.theme = isDark() ? "light" : "dark";
    relabel();
  });
  system.addEventListener("change", relabel);
  relabel();
}

function start() {
  document.title = `${about.registry} · tunebook report`;
  show(byId("registry"), about.registry);
  show(byId("written"), about.written);
  [...rows].sort((a, b) => collator.compare(a.name, b.name)).forEach((row, order) => {
    row.order = order;
    row.text = [row.name, row.spec, row.hash, row.id, row.run, row.dialect, targets[row.target]]
      .join(" ").toLowerCase();
  });
  targets.forEach((name, value) => byId("target").append(html("option", { value }, name)));
  byId("target").hidden = targets.length < 2;
  const listen = (id, changes, streak) =>
    byId(id).addEventListener("input", () => go(changes(byId(id).value), streak));
  listen("search", (search) => ({ search }), "typing");
  listen("target", (value) => ({ target: targets[value] }));
  listen("state", (value) => ({ state: value }));
  document.querySelectorAll("[role=tab]").forEach((tab, place, tabs) => {
    tab.addEventListener("click", () => go({ view: place ? tab.dataset.view : "" }));
    tab.addEventListener("keydown", ({ key }) => {
      const next = tabs[place + { ArrowRight: 1, ArrowLeft: -1 }[key]];
      next?.focus();
      next?.click();
    });
  });
  addEventListener("popstate", follow);
  offerThemes();
  follow();
  byId("main").hidden = false;
}

start();

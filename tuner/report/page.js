// The report's views, and the filter that they share.

const { rows, targets, families, causes, ...about } = JSON.parse(byId("data").textContent);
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
    cell: (row) => (row.gflops == null ? NOTHING : figure(row.gflops)),
  },
  { key: "speedup", title: "Against default", cell: speedupCell },
  { key: "trials", title: "Trials", cell: (row) => whole(row.trials) },
  {
    key: "failed", title: "Failed",
    cell: (row) => html("span", { class: row.failed ? "bad" : "muted" }, whole(row.failed)),
  },
];
const collator = new Intl.Collator("en", { numeric: true });
const topSpeedup = largest(rows.map((row) => row.speedup ?? 0), 2);
const state = { view: "workloads", column: COLUMNS[3], rising: false, page: 0, shown: [] };

function update() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const [target, matches] = [byId("target").value, STATES[byId("state").value]];
  for (const row of rows) {
    row.shown = (target === "" || row.target === +target) && Boolean(matches(row))
      && words.every((word) => row.text.includes(word));
  }
  state.shown = rows.filter((row) => row.shown).sort(compare);
  state.page = 0;
  if (!state.selected?.shown) state.selected = state.shown[0];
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
  ({ workloads: drawWorkloads, families: drawFamilies, failures: drawFailures })[state.view]();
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
      html("div", { class: "label" }, "Workloads by gain"), histogram(speedups)));
}

function nothing(otherwise) {
  const text = !rows.length ? "There are no records yet. Add some with `tunebook tune`."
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
  return row.seconds ? duration(row.seconds) : html("span", { class: "muted" }, "not timed");
}

function speedupCell(row) {
  const bar = html("span");
  bar.style.width = percent(Math.max(0, Math.log(row.speedup ?? 1) / Math.log(topSpeedup)));
  return [times(row.speedup), html("span", { class: "meter" }, bar)];
}

function heading(column) {
  const sorted = column === state.column;
  const click = () => keepingFocus(byId("table"), () => {
    Object.assign(state, { column, rising: sorted ? !state.rising : Boolean(column.rising) });
    state.selected = null;
    update();
  });
  return html("th", { "aria-sort": sorted && (state.rising ? "ascending" : "descending") },
    button({ class: "plain", "data-focus": column.key, click }, column.title));
}

function drawWorkloads() {
  const { shown, page, selected } = state;
  const turn = (page) => keepingFocus(byId("table"), () => {
    state.page = page;
    drawWorkloads();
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
  if (selected) show(byId("detail"), detail(selected));
}

function step(event) {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const row = move && state.shown[state.shown.indexOf(state.selected) + move];
  if (!row) return;
  event.preventDefault();
  select(row);
}

function select(row) {
  const page = Math.floor(state.shown.indexOf(row) / PAGE);
  Object.assign(state, { selected: row, view: "workloads", page });
  drawView();
  byId("table").querySelector("[aria-current=true] button").focus();
  if (getComputedStyle(byId("detail")).position === "static") byId("detail").scrollIntoView();
}

function detail(row) {
  const fact = (name, value) => value !== NOTHING
    && html("div", {}, html("dt", {}, name), html("dd", {}, value));
  const record = row.record && `record ${row.record}`;
  const origin = [targets[row.target], record, row.origin].filter(Boolean);
  return [
    html("h2", {}, row.name),
    row.spec !== row.name && html("code", {}, row.spec),
    html("p", { class: "muted" }, origin.join(" · ")),
    html("dl", {},
      fact(row.pinned ? "Pinned" : "Best", timeCell(row)),
      fact("Default", duration(row.default)),
      fact("Gain", times(row.speedup)),
      fact("GFLOP/s", COLUMNS[2].cell(row)),
      fact("Trials", whole(row.trials)),
      fact("Updated", html("span", { title: `${row.updated} UTC` }, row.updated.slice(0, 10)))),
    row.note && html("p", {}, prose(row.note)),
    row.trials > 1 && row.steps.length > 0
      && [html("h3", {}, "Each trial's time, and the best so far"), tuningCurve(row)],
    row.loops && [html("h3", {}, "Schedule"), loopNest(row.loops)],
    row.failed > 0 && html("h3", {}, "Failures"),
    row.causes.map(([number, status, error]) => html("p", {},
      html("span", { class: "bad" }, `${whole(number)} × ${status} `), error)),
  ];
}

function drawFamilies() {
  const visible = families.map((family) => {
    const strips = family.strips
      .map((strip) => ({ ...strip, points: strip.points.filter(([, at]) => rows[at].shown) }))
      .filter((strip) => strip.points.length);
    return { ...family, strips };
  }).filter((family) => family.strips.length);
  if (!visible.length) {
    show(byId("families"), nothing("Only tunebook's own workloads have families."));
    return;
  }
  const legend = "A family is one computation at different sizes. Each dot is a stored size, and "
    + "other sizes borrow from the nearest. At a small red dot, nothing works.";
  paged(byId("families"), visible, 20, (page) => [
    html("p", { class: "muted" }, legend), page.map(familyCard),
  ]);
}

function familyCard(family) {
  const most = largest(family.strips.map((strip) => strip.points.at(-1)[0]), 8);
  const sizes = count(total(family.strips, (strip) => strip.points.length), "size");
  const strip = ({ pattern, points }) => {
    const covered = points.filter(([, place]) => rows[place].record).map(([n]) => n);
    const marked = pattern.split(/\b(n)\b/).map((part, i) => (i % 2 ? html("b", {}, part) : part));
    return html("div", { class: "strip" },
      html("div", {},
        html("code", {}, marked),
        html("p", { class: "muted" }, covered.length ? `n = ${sizeList(covered)}` : "none works")),
      sizeStrip(points, most, rows, select));
  };
  return paged(html("div", { class: "card family" }), family.strips, 8, (page) => [
    html("h2", {}, family.title,
      html("span", { class: "muted" }, `${sizes} · ${targets[family.target]}`)),
    page.map(strip),
  ]);
}

function drawFailures() {
  const visible = causes.map((cause) => {
    const hit = cause.rows.filter(([place]) => rows[place].shown);
    return { ...cause, all: cause.rows, rows: hit, records: total(hit, ([, number]) => number) };
  }).filter((cause) => cause.records).sort((a, b) => b.records - a.records);
  const link = ([place]) =>
    button({ class: "plain link", click: () => select(rows[place]) }, rows[place].name);
  const line = (cause) => html("tr", {},
    html("td", {}, whole(cause.records)),
    html("td", { class: "left bad" }, cause.status),
    html("td", { class: "left" }, html("code", {}, cause.error || "No message was stored.")),
    html("td", { class: "left" }, cause.rows.slice(0, 3).map(link),
      cause.rows.length > 3 && button({ class: "plain link", click: () => listHit(cause) },
        `All ${whole(cause.rows.length)} workloads`)));
  const titles = ["Trials", "Status", "Cause", "Workloads"]
    .map((title, i) => html("th", { class: i > 0 && "left" }, title));
  const card = html("div", { class: "card scroll" });
  show(byId("failures"), visible.length
    ? paged(card, visible, PAGE, (page) => html("table", {},
      html("thead", {}, html("tr", {}, titles)), html("tbody", {}, page.map(line))))
    : show(card, nothing("No trial failed.")));
}

// The cause becomes one more choice of state, so that it shows, and is undone like the others.
function listHit(cause) {
  const hit = new Set(cause.all.map(([place]) => rows[place]));
  STATES.cause = (row) => hit.has(row);
  byId("state").querySelector("[value=cause]")?.remove();
  byId("state").append(html("option", { value: "cause" }, `${cause.status}: ${cause.error}`));
  byId("state").value = "cause";
  state.view = "workloads";
  update();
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
    row.text = [row.name, row.spec, row.hash, row.record].join(" ").toLowerCase();
  });
  targets.forEach((name, value) => byId("target").append(html("option", { value }, name)));
  byId("target").hidden = targets.length < 2;
  for (const id of ["search", "target", "state"]) byId(id).addEventListener("input", update);
  for (const tab of document.querySelectorAll("[role=tab]")) {
    tab.addEventListener("click", () => {
      state.view = tab.dataset.view;
      drawView();
    });
  }
  offerThemes();
  update();
  byId("main").hidden = false;
}

start();

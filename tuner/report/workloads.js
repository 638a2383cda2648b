// The table of workloads, and the record of the one that is selected.

const COLUMNS = [
  { key: "name", title: "Workload", rising: true, cell: nameCell },
  { key: "seconds", title: "Time", rising: true, byTarget: true, cell: timeCell },
  { key: "gflops", title: "GFLOP/s", byTarget: true, cell: (row) => row.rate ?? NOTHING },
  { key: "speedup", title: "Against default", cell: speedupCell },
  { key: "roofline", title: "Of roofline", cell: (row) => share(row.roofline) },
  { key: "trials", title: "Trials", cell: (row) => whole(row.trials) },
  {
    key: "failed", title: "Failed",
    cell: (row) => html("span", { class: row.failed ? "bad" : "muted" }, whole(row.failed)),
  },
];
const MOST_CAUSES = 5;
const MOST_USES = 5;

// Missing values come last either way, and times of different targets are never ranked together.
function compare(a, b) {
  const { key, byTarget } = state.column;
  if (byTarget && a.target !== b.target) return a.target - b.target;
  const [x, y] = key === "name" ? [a.order, b.order] : [a[key], b[key]];
  if (x == null || y == null) return (x == null) - (y == null) || a.order - b.order;
  return (state.rising ? x - y : y - x) || a.order - b.order;
}

function timeCell(row) {
  if (!row.record) return html("span", { class: "bad" }, "none works");
  return row.seconds ? row.time : html("span", { class: "muted" }, "not timed");
}

function speedupCell(row) {
  return [times(row.speedup), meter(Math.log(row.speedup ?? 1) / Math.log(topSpeedup))];
}

// Sorting shows the head of the new order, and keeps the selected record beside it.
function heading(column) {
  const sorted = column === state.column;
  const order = sorted && (state.rising ? "ascending" : "descending");
  return sortingHeading(column.key, column.title, order, () => go({
    sort: column.key,
    reversed: sorted && !addressed().reversed && "1",
    "workloads.page": state.shown.length > PAGE && 1,
    ...state.selected && { row: keyOf(state.selected) },
  }));
}

function drawWorkloads() {
  const { shown, selected } = state;
  show(byId("table"), !shown.length ? nothing() : choiceTable("workloads", {
    items: shown, size: PAGE, chosen: selected, choose: select, headings: COLUMNS.map(heading),
    cells: (row) => COLUMNS.map((column) => column.cell(row)),
  }));
  byId("detail").hidden = !selected;
  if (selected && selected !== state.detailed) {
    show(byId("detail"), detail(selected)).scrollTop = 0;
    state.detailed = selected;
  }
}

function select(row, streak = null) {
  const changes = { view: "workloads", row: keyOf(row), "workloads.page": "" };
  go({ ...changes, ...!row.shown && UNFILTERED }, streak);
  stopOf("workloads").focus();
  if (!streak) reveal(byId("detail"));
}

function detail(row) {
  return [
    html("h2", {}, row.name),
    row.spec !== row.name && html("code", {}, row.spec),
    provenance(row, targets[row.target]),
    html("dl", {},
      fact(row.pinned ? "Pinned" : "Best", timeCell(row)),
      fact("Default", duration(row.default)),
      fact("Gain", times(row.speedup)),
      fact("GFLOP/s", COLUMNS[2].cell(row)),
      fact("Of roofline", share(row.roofline)),
      fact("Trials", whole(row.trials)),
      fact("Updated", html("span", { title: `${row.updated} UTC` }, row.updated.slice(0, 10)))),
    row.scores && html("p", { class: "scores muted" }, "The gain is the ratio of the stored scores: "
      + `${row.scores[1]} for the default, and ${row.scores[0]} for this record.`),
    row.uses.slice(0, MOST_USES).map(usage),
    row.note && html("p", {}, prose(row.note)),
    row.trials > 1 && row.steps.length > 0 && [
      html("h3", {}, "Scores, scaled so that the served record's reads as its time"),
      tuningCurve(row),
    ],
    row.loops && [
      html("h3", {}, row.dialect === "custom" ? "Served configuration" : "Schedule",
        copier(row.python)),
      loopNest(row.loops),
    ],
    row.failed > 0 && [html("h3", {}, "Failures"), ownFailures(row)],
  ];
}

function ownFailures(row) {
  const hits = row.hits.toSorted((a, b) => b.trials - a.trials);
  const others = total(hits.slice(MOST_CAUSES), (hit) => hit.trials);
  return [
    hits.slice(0, MOST_CAUSES).map((hit) => html("p", { class: "failure" },
      html("span", { class: "bad" }, `${whole(hit.trials)} × ${hit.cause.status} `),
      message(hit.cause, [hit]), examples([hit]))),
    others > 0 && html("p", { class: "failure" },
      link(() => go({ view: "failures", search: row.hash, target: targets[row.target] }),
        `${count(others, "more failure")}, of other causes`)),
  ];
}

// Where the browser refuses the clipboard, the text is shown and selected instead.
function copier(text) {
  const click = ({ target }) => (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(
    () => show(target, "Copied"),
    () => getSelection().selectAllChildren(show(byId("detail").querySelector("pre"), text)));
  return button({ class: "plain link copy", click }, "Copy as Python");
}

// The report's views, and the filter that they share.

const { models, rows, targets, families, causes, log, ...about } =
  JSON.parse(byId("data").textContent);
const listings = [...rows, ...models]; // What the log refers to by place
const GAIN = 1.05; // A smaller lead may be noise.
const STATES = {
  "": () => true,
  faster: (row) => row.speedup >= GAIN,
  level: (row) => row.speedup < GAIN,
  pinned: (row) => row.pinned,
  failures: (row) => row.failed > 0,
  unserved: (row) => !row.record,
};
const VIEWS = {
  ...models.length > 0 && { models: drawModels },
  workloads: drawWorkloads, families: drawFamilies, failures: drawFailures, history: drawHistory,
};
const topSpeedup = largest(rows.map((row) => row.speedup ?? 0), 2);
const state = {};

const searched = () => byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
const searchable = (...texts) => texts.flat(Infinity).join(" ").toLowerCase();

// A workload also matches by one of its failures, and then Failures shows that cause alone.
function filter() {
  const words = searched();
  const [target, matches] = [byId("target").value, STATES[byId("state").value]];
  for (const item of listings) {
    const fits = (target === "" || item.target === +target) && Boolean(matches(item));
    const lacking = words.filter((word) => !item.text.includes(word));
    for (const hit of item.hits) hit.shown = fits && lacking.every((word) => hit.text.includes(word));
    item.shown = fits && (!lacking.length || item.hits.some((hit) => hit.shown));
  }
}

function drawView() {
  for (const tab of document.querySelectorAll("[role=tab]")) {
    const current = tab.dataset.view === state.view;
    tab.setAttribute("aria-selected", current);
    tab.tabIndex = current ? 0 : -1;
    byId(tab.dataset.view).hidden = !current;
  }
  byId("summary").hidden = state.view === "models";
  drawSummary();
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
  // A mean that counts each distinct layer once would pass for the gain of the model that was
  // searched for. So a few models have their own gains here, in its place.
  const using = new Set(shown.flatMap((row) => row.uses.map((use) => use.model)));
  const few = models.filter((model) => model.shown && model.speedup && using.has(model));
  if (few.length > (searched().length || about.filtered ? 6 : 2)) few.length = 0;
  const isAllLayers = few.length > 0
    && shown.every((row) => row.uses.some((use) => few.includes(use.model)));
  show(byId("summary"),
    few.map(({ name, target, lead }) => tile(name, times(lead.speedup), [
      `${duration(lead.before)} before, ${lead.time} now`,
      few.length > 1 && targets.length > 1 && html("div", {}, targets[target]),
    ])),
    tile("Workloads", whole(shown.length), [
      shown.length < rows.length && `of ${whole(rows.length)}, `, machines,
      unserved > 0 && html("div", { class: "bad" }, `${whole(unserved)} with nothing that works`),
    ]),
    !isAllLayers && tile("Speed against the default", times(mean),
      mean ? `geometric mean of ${count(speedups.length, "workload")}` : "no default was measured"),
    tile("Trials", whole(trials), failed ? `${whole(failed)} failed` : "none failed"),
    mean && html("div", { class: "card wide" },
      html("div", { class: "label" }, "Workloads, counted by their gain over the default"), histogram(speedups)));
}

function nothing(otherwise) {
  const none = models.length ? "No layer of these models has a record of its own."
    : about.filtered ? "No record matches what this report was asked for."
    : "There are no records yet. Add some with `tunebook tune`.";
  const text = !rows.length ? none : state.shown.length ? otherwise : "Nothing matches the filter.";
  return html("p", { class: "empty" }, prose(text));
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

function index() {
  const collator = new Intl.Collator("en", { numeric: true });
  listings.toSorted((a, b) => collator.compare(a.name, b.name)).forEach((item, order) => {
    const words = [item.name, item.spec, item.hash, item.dialect, targets[item.target]];
    Object.assign(item, { order, hits: [], uses: [] });
    item.text = searchable(words, provenanceWords(item));
  });
  models.forEach(indexModel);
  for (const { id, subject, kind, places } of log) {
    for (const at of places) listings[at].text += ` ${searchable(id, kind !== "run" ? subject : "")}`;
  }
  for (const cause of causes) {
    for (const hit of cause.hits) {
      const trials = hit.examples.map(({ id, config }) => [id, config]);
      Object.assign(hit, { cause, text: searchable(cause.status, message(cause, [hit]), trials) });
      rows[hit.row].hits.push(hit);
    }
  }
}

function start() {
  document.title = `${about.registry} · tunebook report`;
  show(byId("registry"), about.registry);
  show(byId("written"), about.written);
  index();
  targets.forEach((name, value) => byId("target").append(html("option", { value }, name)));
  byId("target").hidden = targets.length < 2;
  const listen = (id, changes, streak) =>
    byId(id).addEventListener("input", () => go(changes(byId(id).value), streak));
  listen("search", (search) => ({ search }), "typing");
  listen("target", (value) => ({ target: targets[value] }));
  listen("state", (value) => ({ state: value }));
  for (const tab of byId("tabs").children) {
    tab.hidden = !(tab.dataset.view in VIEWS);
    tab.addEventListener("click", () => go({ view: tab.dataset.view }));
  }
  oneStop(byId("tabs"), { activates: true });
  addEventListener("popstate", arrive);
  offerThemes();
  byId("main").hidden = false;
  arrive();
}

start();

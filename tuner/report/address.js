// The view, the filters, the selection and the pages live in the URL, so a link and Back both lead
// to them.

const keyOf = (item) => `${item.hash} ${targets[item.target]}`;
const UNFILTERED = { search: "", target: "", state: "" };

function addressed() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

// Typing and stepping through rows replace the entry that they made, or Back would take for ever.
function go(changes, streak = null) {
  const refilters = Object.keys(UNFILTERED).some((key) => key in changes);
  const kept = Object.entries(addressed()).filter(([key]) => !(refilters && key.endsWith(".page")));
  const entries = Object.entries({ ...Object.fromEntries(kept), ...changes });
  const hash = `#${new URLSearchParams(entries.filter(([, value]) => value))}`;
  const goesOn = streak && history.state === streak;
  if (hash !== (location.hash || "#")) {
    history[goesOn ? "replaceState" : "pushState"](streak, "", hash);
  }
  keepingFocus(follow);
}

function follow() {
  const asked = addressed();
  offerCause(asked.state);
  if (byId("search").value !== (asked.search ?? "")) byId("search").value = asked.search ?? "";
  byId("target").value = targets.includes(asked.target) ? targets.indexOf(asked.target) : "";
  byId("state").value = Object.hasOwn(STATES, asked.state) ? asked.state : "";
  const column = COLUMNS.find(({ key }) => key === asked.sort) ?? COLUMNS[3];
  Object.assign(state, {
    view: Object.hasOwn(VIEWS, asked.view) ? asked.view
      : models.length && !asked.row ? "models" : "workloads",
    column,
    rising: Boolean(column.rising) !== Boolean(asked.reversed),
  });
  filter();
  state.shown = rows.filter((row) => row.shown).sort(compare);
  state.selected = chosenAmong(rows, state.shown, asked.row);
  state.model = chosenAmong(models, models.filter((model) => model.shown), asked.model);
  const isNamed = asked.plan && state.model && keyOf(state.model) === asked.model;
  state.plan = isNamed ? state.model.plans.find(({ record }) => record === asked.plan)
    : state.model?.lead;
  const missing = [
    asked.target && !byId("target").value
      && `This report has no target ${asked.target}, so it shows all. `,
    asked.state && !byId("state").value && "This report does not have the link's state or cause. ",
    state.view === "workloads" && absence("workload", rows, asked.row),
    (state.view === "models" || !models.length) && absence("model", models, asked.model),
    state.view === "models" && state.model && !state.plan && [
      `Plan ${shortId(asked.plan)} is no longer among this model's best. `,
      link(() => selectModel(state.model), "See those that are."),
    ],
  ];
  show(byId("notice"), missing).hidden = !missing.some(Boolean);
  drawView();
}

// A filter may hide what the URL names. But nothing stands in for what the report does not have.
function chosenAmong(all, shown, key) {
  const named = all.find((item) => keyOf(item) === key);
  if (key && !named) return undefined;
  return named?.shown ? named : shown[0];
}

function absence(noun, all, key) {
  if (!key || all.some((item) => keyOf(item) === key)) return null;
  const [hash, ...target] = key.split(" ");
  const deletion = !all.some((item) => item.hash === hash)
    && log.find((entry) => entry.kind === "delete" && entry.subject === hash);
  return `This report has no ${noun} ${hash.slice(0, 12)} on ${target.join(" ") || "any target"}. `
    + (deletion ? `It was deleted${signed(deletion)}`
      : "It may have been deleted, or left out when the report was written.");
}

// For a link that was opened. After Back, the browser then scrolls to where the reader was.
function arrive() {
  keepingFocus(follow);
  if (state.view === "workloads" && addressed().row && state.selected) {
    byId("table").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
    reveal(byId("detail"));
  } else if (state.view === "models" && addressed().model && state.plan) {
    reveal(byId("model"));
  }
}

// The view, the filters and the selection live in the URL, so a link and Back both lead to them.

const keyOf = (row) => `${row.hash} ${targets[row.target]}`;

function addressed() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

// Typing and stepping through rows replace the entry that they made, or Back would take for ever.
function go(changes, streak = null) {
  const entries = Object.entries({ ...addressed(), ...changes }).filter(([, value]) => value);
  const hash = `#${new URLSearchParams(entries)}`;
  const goesOn = streak && history.state === streak;
  if (hash !== (location.hash || "#")) {
    history[goesOn ? "replaceState" : "pushState"](streak, "", hash);
  }
  follow();
}

// Whatever the URL says that this page does not have is passed over.
function follow() {
  const asked = addressed();
  if (/^cause\d+$/.test(asked.state)) offerCause(+asked.state.slice(5));
  if (byId("search").value !== (asked.search ?? "")) byId("search").value = asked.search ?? "";
  byId("target").value = targets.includes(asked.target) ? targets.indexOf(asked.target) : "";
  byId("state").value = Object.hasOwn(STATES, asked.state) ? asked.state : "";
  const column = COLUMNS.find(({ key }) => key === asked.sort) ?? COLUMNS[3];
  Object.assign(state, {
    view: Object.hasOwn(VIEWS, asked.view) ? asked.view : "workloads",
    column,
    rising: Boolean(column.rising) !== Boolean(asked.reversed),
    selected: rows.find((row) => keyOf(row) === asked.row),
  });
  update();
}

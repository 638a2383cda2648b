// The views beside the table: families, failures and history.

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
  const visible = causes.map((cause, number) => {
    const hit = cause.rows.filter(([place]) => rows[place].shown);
    return { ...cause, number, rows: hit, records: total(hit, ([, trials]) => trials) };
  }).filter((cause) => cause.records).sort((a, b) => b.records - a.records);
  const line = (cause) => {
    const messages = new Set(cause.rows.slice(0, 3).map(([place]) => cause.messages[place]));
    return html("tr", {},
      html("td", {}, whole(cause.records)),
      html("td", { class: "left bad" }, cause.status),
      html("td", { class: "left" },
        [...messages].map((text) => html("code", {}, text || "No message was stored."))),
      html("td", { class: "left" }, links(cause.rows.map(([place]) => place), () => {
        offerCause(cause.number);
        go({ state: `cause${cause.number}`, view: "workloads" });
      })));
  };
  listed("failures", visible, ["Trials", "Status", "Cause", "Workloads"], line, "No trial failed.");
}

// A cause is one more choice of state, so that it shows, and is undone like the others.
function offerCause(number) {
  const [cause, value] = [causes[number], `cause${number}`];
  if (!cause || value in STATES) return;
  const hit = new Set(cause.rows.map(([place]) => rows[place]));
  STATES[value] = (row) => hit.has(row);
  const [message] = Object.values(cause.messages);
  byId("state").append(html("option", { value }, `${cause.status}: ${message.slice(0, 80)}`));
}

// An entry shows if it bears on a row that does, or if the search finds its own words.
function drawHistory() {
  const words = searched();
  const isFiltered = state.shown.length < rows.length || words.length > 0;
  const says = (entry) => words.length > 0 && words.every((word) =>
    [entry.id, entry.who, entry.what, entry.note].join(" ").toLowerCase().includes(word));
  const visible = log.filter((entry) =>
    !isFiltered || says(entry) || entry.rows.some((place) => rows[place].shown));
  const line = (entry) => html("tr", {},
    html("td", {}, entry.when),
    html("td", { class: "left" }, html("code", {}, entry.id.slice(0, 8))),
    [entry.who, entry.what, entry.note].map((text) => html("td", { class: "left" }, text)),
    html("td", { class: "left" }, links(entry.rows.filter((place) => rows[place].shown))));
  const titles = ["When (UTC)", "Id", "Who", "What", "Note", "Workloads"];
  listed("history", visible, titles, line, "Nothing in the log bears on these workloads.");
}

function links(places, showAll) {
  const link = (place) =>
    button({ class: "plain link", click: () => select(rows[place]) }, rows[place].name);
  const all = `${whole(places.length)} workloads`;
  return [places.slice(0, 3).map(link), places.length > 3 && (showAll
    ? button({ class: "plain link", click: showAll }, `All ${all}`)
    : html("span", { class: "muted" }, `${all} in all`))];
}

function listed(view, items, titles, line, otherwise) {
  const head = titles.map((title, i) => html("th", { class: i > 0 && "left" }, title));
  const card = html("div", { class: "card scroll listing" });
  show(byId(view), items.length
    ? paged(card, items, PAGE, (page) => html("table", {},
      html("thead", {}, html("tr", {}, head)), html("tbody", {}, page.map(line))))
    : show(card, nothing(otherwise)));
}

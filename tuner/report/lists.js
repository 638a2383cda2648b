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
  show(byId("families"), paged("families", visible, 20, (page) => [
    html("p", { class: "muted" }, legend), page.map(familyCard),
  ]));
}

function familyCard(family) {
  const most = largest(family.strips.map((strip) => strip.points.at(-1)[0]), 8);
  const sizes = count(total(family.strips, (strip) => strip.points.length), "size");
  const strip = ({ pattern, points }) => {
    const covered = points.filter(([, place]) => rows[place].record).map(([n]) => n);
    const marked = pattern.split(/\b(n)\b/).map((part, i) => (i % 2 ? html("b", {}, part) : part));
    return oneStop(html("div", { class: "strip" },
      html("div", {},
        html("code", {}, marked),
        html("p", { class: "muted" }, covered.length ? `n = ${sizeList(covered)}` : "none works"),
        html("p", {}, links(points.map(([, place]) => rows[place])))),
      sizeStrip(points, most, rows, select)));
  };
  return html("div", { class: "card family" },
    html("h2", {}, family.title,
      html("span", { class: "muted" }, `${sizes} · ${targets[family.target]}`)),
    paged(`${family.hash}-${family.target}`, family.strips, 8, (page) => page.map(strip)));
}

// A cause's message, with the range that each of its numbers takes in these hits.
function message({ words }, hits) {
  const range = (slot) => {
    const ends = hits.flatMap((hit) => hit.ranges[slot]).sort(([a], [b]) => a - b);
    const [low, high] = [ends[0][1], ends.at(-1)[1]];
    return low === high ? low : `${low}${low.startsWith("-") ? " to " : "–"}${high}`;
  };
  return words.map((text, i) => (i ? range(i - 1) : "") + text).join("");
}

// The trials behind some hits: configurations by their parameters, and schedules by their ids.
function examples(hits) {
  const named = hits.flatMap((hit) => hit.examples).slice(0, 8);
  const others = total(hits, (hit) => hit.trials) - named.length;
  return html("span", { class: "examples" },
    named.some(({ config }) => config)
      ? named.map(({ id, config }) => html("code", {}, `${shortId(id)} ${config ?? ""}`))
      : `${named.length > 1 ? "Records" : "Record"} ${named.map(({ id }) => shortId(id)).join(", ")}`,
    others > 0 && ` and ${whole(others)} more`);
}

function drawFailures() {
  const visible = causes.map((cause) => {
    const hits = cause.hits.filter((hit) => hit.shown).sort((a, b) => b.trials - a.trials);
    return { cause, hits, trials: total(hits, (hit) => hit.trials) };
  }).filter(({ trials }) => trials).sort((a, b) => b.trials - a.trials);
  const line = ({ cause, hits, trials }) => html("tr", {},
    html("td", {}, whole(trials)),
    html("td", { class: "left bad" }, cause.status),
    html("td", { class: "left" },
      html("code", { class: "message" }, message(cause, hits) || "No message was stored."),
      examples(hits)),
    html("td", { class: "left" }, links(hits.map((hit) => rows[hit.row]), () => {
      go({ state: `cause-${cause.id}`, view: "workloads" });
      stopOf("workloads").focus();
    })));
  listed("failures", visible, ["Trials", "Status", "Cause", "Workloads"], line, "No trial failed.");
}

// A cause is one more choice of state, so that it shows, and is undone like the others.
function offerCause(value) {
  const cause = causes.find(({ id }) => `cause-${id}` === value);
  if (!cause || value in STATES) return;
  const hit = new Set(cause.hits.map(({ row }) => rows[row]));
  STATES[value] = (row) => hit.has(row);
  const text = `${cause.status}: ${message(cause, cause.hits).slice(0, 80)}`;
  byId("state").append(html("option", { value }, text));
}

// An entry shows if it bears on something that does, or if the search finds its own words.
function drawHistory() {
  const words = searched();
  const isFiltered = listings.some((item) => !item.shown) || words.length > 0;
  const says = ({ id, subject, who, what, note }) => words.length > 0
    && words.every((word) => searchable(id, subject, who, what, note).includes(word));
  const shown = (entry) => entry.places.map((at) => listings[at]).filter((item) => item.shown);
  const visible = log.filter((entry) => !isFiltered || says(entry) || shown(entry).length);
  const line = (entry) => html("tr", {},
    html("td", {}, entry.when),
    html("td", { class: "left" }, html("code", {}, shortId(entry.id))),
    [entry.who, entry.what, entry.note].map((text) => html("td", { class: "left" }, text)),
    html("td", { class: "left" }, links(shown(entry))));
  const titles = ["When (UTC)", "Id", "Who", "What", "Note", "Bears on"];
  listed("history", visible, titles, line, "Nothing in the log bears on these workloads.");
}

function links(items, showAll) {
  return [
    items.slice(0, 3).map((item) => link(() => (item.plans ? selectModel : select)(item), item.name)),
    items.length > 3 && (showAll
      ? link(showAll, `All ${count(items.length, "workload")}`)
      : html("span", { class: "muted" }, `and ${whole(items.length - 3)} more`)),
  ];
}

function listed(view, items, titles, line, otherwise) {
  const headings = titles.map((title, i) => html("th", { class: i > 0 && "left" }, title));
  show(byId(view), html("div", { class: "card listing" }, items.length
    ? oneStop(paged(view, items, PAGE, (page) => table(headings, page.map(line))))
    : nothing(otherwise)));
}

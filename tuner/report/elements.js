// Builds elements and formats numbers. Stored text only ever becomes a text node.

const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return show(element, children);
}

function show(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const button = (attributes, ...children) =>
  html("button", { type: "button", ...attributes }, children);

const NOTHING = "–";
const whole = (number) => number.toLocaleString("en-US");
const count = (number, noun, nouns = `${noun}s`) =>
  `${whole(number)} ${number === 1 ? noun : nouns}`;
const figure = (value) => value.toFixed(value < 9.995 ? 2 : value < 99.95 ? 1 : 0);
const short = (value) => String(+value.toPrecision(2));
const times = (ratio) => (ratio == null ? NOTHING : `${figure(ratio)}×`);
const share = (part) => (part == null ? NOTHING : `${Math.round(100 * part)}%`);
const percent = (fraction) => `${(100 * fraction).toFixed(2)}%`;
const total = (items, of) => items.reduce((sum, item) => sum + of(item), 0);
const largest = (values, least) => values.reduce((a, b) => Math.max(a, b), least);

function duration(seconds, format = figure) {
  if (seconds == null) return NOTHING;
  const units = [["s", 1], ["ms", 1e-3], ["µs", 1e-6]];
  const [unit, size] = units.find(([, size]) => seconds >= size * 0.9995) ?? ["ns", 1e-9];
  return `${format(seconds / size)} ${unit}`;
}

function prose(text) {
  return text.split("`").map((part, i) => (i % 2 ? html("code", {}, part) : part));
}

const link = (click, ...children) => button({ class: "plain link", click }, children);
// A long name wraps at its separators, and not in the middle of a word.
const breakable = (name) => name.split(/(?<=[./_])/).map((part, i) => [i > 0 && html("wbr"), part]);
const shortId = (id) => id.slice(0, 8);

function fact(name, value) {
  return value !== NOTHING && html("div", {}, html("dt", {}, name), html("dd", {}, value));
}

function meter(fraction, kind = "") {
  const bar = html("span", { class: kind });
  bar.style.width = percent(Math.max(0, fraction));
  return html("span", { class: "meter" }, bar);
}

// Who wrote an entry of the log, when and why.
function signed({ who, when, note }) {
  return `${who && ` by ${who}`} on ${when} UTC${note && `: ${note}`}`;
}

// Where a record or a plan comes from. Its pin has a signer and a note of its own.
function provenance({ record, first, origin, source, pinned, pinning }, target) {
  const ids = record && `record ${shortId(record)}${first ? ` (first ${shortId(first)})` : ""}`;
  return [
    html("p", { class: "muted" }, [target, ids, origin].filter(Boolean).join(" · ")),
    source && html("p", { class: "muted" },
      `From ${source.kind} ${shortId(source.id)}${signed(source)}`),
    pinned && html("p", { class: "pinning" },
      pinning ? `Pinned${signed(pinning)}` : "Pinned. The log does not say by whom."),
  ];
}

// The words by which the search finds a record or a plan.
function provenanceWords({ record, first, source, pinning }) {
  return [record, first, source?.id, pinning?.id, pinning?.who, pinning?.note];
}

// A long statement wraps under itself, so that the nesting stays visible.
function loopNest(text) {
  return html("pre", {}, text.split("\n").map((line) => {
    const statement = line.trimStart();
    const indent = line.length - statement.length;
    const element = html("span", { class: "line" }, " ".repeat(indent), highlighted(statement));
    element.style.paddingLeft = `${indent + 4}ch`;
    element.style.textIndent = `${-indent - 4}ch`;
    return element;
  }));
}

function highlighted(line) {
  const span = (kind, word) => word && html("span", { class: kind }, word);
  const loop = /^(\S+ )?for( \S+ )in( .*)$/.exec(line);
  const step = /^(pack|prefetch)( .*)$/.exec(line);
  if (loop) {
    return [span("mark", loop[1]), span("keyword", "for"), loop[2], span("keyword", "in"), loop[3]];
  }
  if (step) return [span("mark", step[1]), step[2]];
  return line.startsWith("#") ? span("comment", line) : line;
}

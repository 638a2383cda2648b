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
const times = (ratio) => (ratio == null ? NOTHING : `${figure(ratio)}×`);
const share = (part) => (part == null ? NOTHING : `${Math.round(100 * part)}%`);
const total = (items, of) => items.reduce((sum, item) => sum + of(item), 0);
const largest = (values, least) => values.reduce((a, b) => Math.max(a, b), least);

function duration(seconds, format = figure) {
  if (seconds == null) return NOTHING;
  const units = [["s", 1], ["ms", 1e-3], ["µs", 1e-6]];
  const [unit, size] = units.find(([, size]) => seconds >= size * 0.9995) ?? ["ns", 1e-9];
  return `${format(seconds / size)} ${unit}`;
}

// Only one page of a list is ever in the document, which keeps thousands of rows quick.
function pager(length, size, page, turn) {
  if (length <= size) return null;
  const last = Math.ceil(length / size) - 1;
  const end = Math.min(length, (page + 1) * size);
  const to = (label, wanted) => {
    const disabled = wanted === page || wanted < 0 || wanted > last;
    return button({ disabled, "data-focus": label, click: () => turn(wanted) }, label);
  };
  return html("div", { class: "pager" },
    html("span", {}, `${whole(page * size + 1)}–${whole(end)} of ${whole(length)}`),
    to("First", 0), to("Previous", page - 1), to("Next", page + 1), to("Last", last));
}

function paged(element, items, size, draw, page = 0) {
  const turn = (wanted) =>
    keepingFocus(element, () => toTop(paged(element, items, size, draw, wanted)));
  const shown = items.slice(page * size, (page + 1) * size);
  return show(element, draw(shown), pager(items.length, size, page, turn));
}

function toTop(element) {
  if (element.getBoundingClientRect().top < 0) element.scrollIntoView();
}

// Redrawing replaces the focused button, which would send the keyboard back to the top.
function keepingFocus(element, redraw) {
  const name = document.activeElement?.dataset.focus;
  redraw();
  const found = (selector) => [...element.querySelectorAll(`${selector}:enabled`)].at(-1);
  const next = name && (found(`[data-focus="${name}"]`) ?? found(".pager button"));
  next?.focus({ preventScroll: true });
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

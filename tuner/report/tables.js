// Long lists, and tables in which one row is chosen. Only one page of a list is ever in the
// document, which keeps thousands of rows quick. Its number is in the URL, under the list's name.

const PAGE = 50;

function pageOf(name, items, size, otherwise = 0) {
  const asked = parseInt(addressed()[`${name}.page`], 10) - 1;
  const last = Math.max(0, Math.ceil(items.length / size) - 1);
  const page = Math.min(asked >= 0 ? asked : otherwise, last);
  return [items.slice(page * size, (page + 1) * size), last > 0 && pager(name, items, size, page)];
}

function pager(name, { length }, size, page) {
  const last = Math.ceil(length / size) - 1;
  const end = Math.min(length, (page + 1) * size);
  const to = (label, wanted) => {
    const disabled = wanted === page || wanted < 0 || wanted > last;
    const click = () => {
      go({ [`${name}.page`]: wanted + 1 });
      if (groupNamed(name).getBoundingClientRect().top < 0) groupNamed(name).scrollIntoView();
    };
    return button({ disabled, "data-focus": label, click }, label);
  };
  return html("div", { class: "pager" },
    html("span", {}, `${whole(page * size + 1)}–${whole(end)} of ${whole(length)}`),
    to("First", 0), to("Previous", page - 1), to("Next", page + 1), to("Last", last));
}

function paged(name, items, size, draw) {
  const [page, turner] = pageOf(name, items, size);
  return html("div", { "data-group": name }, draw(page), turner);
}

function table(headings, lines) {
  return html("div", { class: "scroll" },
    html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, lines)));
}

// `order` is "ascending" or "descending" for the column that the table is sorted by.
function sortingHeading(key, title, order, click) {
  return html("th", { "aria-sort": order },
    button({ class: "plain", "data-focus": key, click }, title));
}

// Each row's first cell has its one button. Up and down choose a row, starting from the focused
// one. Left and right lead to the headings and the pager.
function choiceTable(name, { items, size, chosen, choose, headings, cells }) {
  const home = Math.floor(Math.max(items.indexOf(chosen), 0) / size);
  const [page, turner] = pageOf(name, items, size, home);
  const line = (item) => {
    const keydown = (event) => {
      const strides = { ArrowDown: 1, ArrowUp: -1, PageDown: size, PageUp: -size };
      const next = items[stepped(event, items.indexOf(item), items.length, strides)];
      if (!next) return;
      event.preventDefault();
      choose(next, "stepping");
    };
    return html("tr", { "aria-current": item === chosen, click: () => choose(item), keydown },
      cells(item).map((cell) => html("td", {}, cell)));
  };
  const lines = page.map(line);
  const group = html("div", { class: "choices", "data-group": name }, table(headings, lines), turner);
  const current = lines[Math.max(page.indexOf(chosen), 0)].querySelector("button");
  const stops = [...group.querySelectorAll(CONTROLS)]
    .filter((control) => control === current || !control.closest("tbody"));
  return oneStop(group, { stops, current });
}

function nameCell(item) {
  return [
    button({ class: "plain name", title: item.name },
      item.pinned && html("span", { class: "tag muted" }, "pinned"), breakable(item.name)),
    targets.length > 1 && html("small", {}, targets[item.target]),
  ];
}

// In a narrow window, what was chosen is far below its table.
function reveal(detail) {
  const { top } = detail.getBoundingClientRect();
  if (top < 0 || top > 0.6 * innerHeight) detail.scrollIntoView();
}

// The table of models, and for the selected one its frontier and the layers of one plan.

const PRECISIONS = ["float32", "int16", "bfloat16", "int8", "int4"];
const MODELS_A_PAGE = 10;
const LAYERS_A_PAGE = 20;

const tinted = (precision) => (PRECISIONS.includes(precision) ? `tint-${precision}` : "");
const tenths = (part) => (part > 0 && part < 0.0005 ? "<0.1%" : `${(100 * part).toFixed(1)}%`);
const timeOf = (plan) => (plan.seconds ? plan.time : "not timed");

function errorOf({ lossy, error }) {
  if (!lossy) return "no loss";
  return error == null ? "not measured" : String(+error.toPrecision(3));
}

// A model stands for the plan that is served without `max_error`, or else for its most accurate.
function indexModel(model) {
  for (const plan of model.plans) {
    const sum = total(plan.layers, ([, seconds]) => seconds);
    plan.layers = plan.layers.map(([name, seconds, precision, place], order) =>
      ({ name, seconds, precision, order, row: rows[place], part: sum && seconds / sum }));
  }
  model.lead = model.plans[model.usual ?? 0];
  model.fastest = model.plans.findLast((plan) => plan.leads && plan.lossy);
  if (model.fastest?.seconds >= model.lead.seconds) model.fastest = undefined;
  Object.assign(model, {
    record: model.lead.record,
    speedup: model.lead.speedup ?? undefined,
    pinned: model.plans.some((plan) => plan.pinned),
  });
  const names = new Set();
  for (const plan of new Set([model.lead, ...model.plans])) {
    for (const [row, layers] of Map.groupBy(plan.layers, (layer) => layer.row)) {
      for (const { name } of layers) names.add(name);
      if (!row || row.uses.some((use) => use.model === model)) continue;
      row.uses.push({ model, plan, layers });
      row.text += ` ${searchable(model.name, model.hash, layers.map(({ name }) => name))}`;
    }
  }
  model.text += ` ${searchable([...names], model.plans.map(provenanceWords))}`;
}

function drawModels() {
  const shown = models.filter((model) => model.shown);
  const { model, plan } = state;
  const titles = ["Model", "Before", "After", "Gain", "Fastest", "Its gain", "Its error"];
  const cells = (each) => [
    nameCell(each), duration(each.lead.before), timeOf(each.lead), times(each.lead.speedup),
    ...each.fastest ? [each.fastest.time, times(each.fastest.speedup), errorOf(each.fastest)]
      : [NOTHING, NOTHING, NOTHING],
  ];
  const others = state.shown.length > 0 && link(() => go({ view: "workloads" }),
    `See the ${count(state.shown.length, "workload that does", "workloads that do")}.`);
  show(byId("model-table"), shown.length ? choiceTable("models", {
    items: shown, size: MODELS_A_PAGE, chosen: model, choose: selectModel, cells,
    headings: titles.map((title) => html("th", {}, title)),
  }) : html("p", { class: "empty" }, "No model matches the filter. ", others));
  show(byId("model"), plan && [frontierCard(model, plan), layersCard(plan)]).hidden = !plan;
}

function selectModel(model, streak = null, plan = null) {
  const changes = { view: "models", model: keyOf(model), plan: plan?.record, "models.page": "" };
  go({ ...changes, "layers.page": "", ...!model.shown && UNFILTERED }, streak);
  stopOf("models").focus();
  if (!streak) reveal(byId("model"));
}

function frontierCard(model, chosen) {
  const choose = (group) => (plan, streak = null) => {
    go({ view: "models", model: keyOf(model), plan: plan.record, "plans.page": "" }, streak);
    stopOf(group).focus();
  };
  const cells = (plan) => [
    button({ class: "plain" }, errorOf(plan),
      plan.pinned && html("span", { class: "tag muted" }, "pinned")),
    timeOf(plan), times(plan.speedup), precisionBar(plan),
  ];
  const charted = model.plans.filter((plan) => plan.seconds && (!plan.lossy || plan.error != null));
  const used = PRECISIONS.filter((name) =>
    model.plans.some(({ layers }) => layers.some((layer) => layer.precision === name)));
  const differ = new Set(charted.map((plan) => plan.sizes)).size > 1;
  return html("section", { class: "card", id: "frontier" },
    html("div", { class: "detail" },
      html("h2", {}, model.name),
      html("dl", {},
        fact("Before", duration(chosen.before)), fact("After", timeOf(chosen)),
        fact("Gain", times(chosen.speedup)), fact("Error", errorOf(chosen))),
      html("p", {}, prose(whenServed(chosen)), chosen.sizes && ` Times are for ${chosen.sizes}.`),
      charted.length > 1 && [
        html("h3", {}, "Time against error. Choose a point for its layers"),
        frontierChart(charted, chosen, choose("points")),
      ],
      differ && html("p", { class: "bad" }, "These plans were timed at different sizes.")),
    choiceTable("plans", {
      items: model.plans, size: PAGE, chosen, choose: choose("plans"), cells,
      headings: ["Error", "Time", "Gain", "Time by precision"].map((title) => html("th", {}, title)),
    }),
    html("div", { class: "detail" },
      html("p", { class: "legend muted" }, used.map((name) => html("span", {}, precisionName(name)))),
      provenance(chosen, targets[model.target]),
      chosen.choices && html("p", { class: "muted" }, `Choices: ${chosen.choices}`)));
}

function whenServed({ lossy, error }) {
  if (!lossy) return "This plan needs no `max_error`.";
  if (!error) return "This plan needs a `max_error`.";
  // Rounded up, or the budget that the reader copies would fall just short.
  const near = +error.toPrecision(2);
  const enough = near >= error ? near : short(near + 10 ** (Math.floor(Math.log10(error)) - 1));
  return `This plan is within \`max_error=${enough}\`.`;
}

// How many layers each precision has, and their share of the time. The widest type comes first.
function precisionShares({ layers }) {
  return [...Map.groupBy(layers, (layer) => layer.precision)]
    .map(([name, own]) => ({ name, layers: own.length, part: total(own, (layer) => layer.part) }))
    .sort((a, b) => PRECISIONS.indexOf(a.name) - PRECISIONS.indexOf(b.name));
}

function precisionBar(plan) {
  const shares = precisionShares(plan);
  const title = shares.map(({ name, part }) => `${name} ${share(part)}`).join(", ");
  return shares.length > 0 && html("span", { class: "stack", role: "img", title },
    shares.map(({ name, part }) => {
      const piece = html("span", { class: tinted(name) });
      piece.style.width = percent(part);
      return piece;
    }));
}

const precisionName = (name) => [html("span", { class: `swatch ${tinted(name)}` }), name];

function layersCard(plan) {
  if (!plan.layers.length) {
    return html("section", { class: "card empty", id: "layers" }, "This plan's layers were not timed.");
  }
  const inOrder = addressed().layers === "order";
  const layers = inOrder ? plan.layers : plan.layers.toSorted((a, b) => b.seconds - a.seconds);
  const most = largest(layers.map((layer) => layer.part), Number.MIN_VALUE);
  const sorting = (title, layers, order) =>
    sortingHeading(`by ${title}`, title, order, () => go({ layers, "layers.page": "" }));
  const headings = [
    sorting("Layer", "order", inOrder && "ascending"),
    html("th", { class: "left" }, "Precision"),
    html("th", {}, "Time"),
    sorting("Share", "", !inOrder && "descending"),
  ];
  const line = ({ name, seconds, precision, part, row }) => html("tr", {},
    html("td", {}, row ? link(() => select(row), breakable(name)) : breakable(name)),
    html("td", { class: "left" }, precisionName(precision)),
    html("td", {}, duration(seconds)),
    html("td", {}, tenths(part), meter(part / most, tinted(precision))));
  return html("section", { class: "card", id: "layers" },
    html("div", { class: "detail" },
      html("h2", {}, count(layers.length, "layer")),
      html("p", { class: "legend" }, precisionShares(plan).map(({ name, layers, part }) =>
        html("span", {}, precisionName(name),
          html("span", { class: "muted" }, ` ${count(layers, "layer")}, ${share(part)}`))))),
    oneStop(paged("layers", layers, LAYERS_A_PAGE, (page) => table(headings, page.map(line)))));
}

// On a workload's record: the models that have it.
function usage({ model, plan, layers }) {
  const part = tenths(total(layers, (layer) => layer.part));
  return html("p", { class: "usage" }, `${count(layers.length, "layer")} of `,
    link(() => selectModel(model, null, plan), model.name), `, and ${part} of its time`);
}

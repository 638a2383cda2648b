// The charts. Horizontal positions are percentages, so text keeps its size at any width.

const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
const rule = (y, kind) => svg("line", { class: kind, x1: 0, x2: "100%", y1: y, y2: y });

function dotButton(attributes, title, click) {
  const keydown = (event) => {
    if (!["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    click();
  };
  return svg("circle", { ...attributes, role: "button", click, keydown }, svg("title", {}, title));
}

const BINS = [
  [1.05, "none"], [1.2, "5%+"], [1.5, "20%+"], [2, "50%+"], [4, "2×+"], [Infinity, "4×+"],
];

function histogram(speedups) {
  const counts = BINS.map(() => 0);
  for (const speedup of speedups) counts[BINS.findIndex(([below]) => speedup < below)] += 1;
  const most = largest(counts, 1);
  const description = counts.map((n, i) => `${BINS[i][1]}: ${n}`).join(", ");
  return svg("svg", { height: 62, role: "img", "aria-label": description },
    counts.map((number, i) => {
      const height = number && Math.max(2, (30 * number) / most);
      const [x, middle] = [0.1, 0.5].map((offset) => percent((i + offset) / BINS.length));
      const width = percent(0.8 / BINS.length);
      return [
        svg("rect", { class: "bin", x, y: 45 - height, width, height, rx: 2 }),
        number > 0 && label(middle, 42 - height, "middle", whole(number)),
        label(middle, 58, "middle", BINS[i][1]),
      ];
    }),
    rule(45, "grid"));
}

// Round values for a logarithmic axis: the finest set that leaves at most five.
function logTicks(low, high) {
  const fine = [1, 1.2, 1.4, 1.6, 1.8, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9];
  let ticks = [];
  for (const leads of [fine, [1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]]) {
    ticks = [];
    for (let power = Math.floor(Math.log10(low)); 10 ** power <= Math.min(high, 1e308); power++) {
      ticks.push(...leads.map((lead) => lead * 10 ** power).filter((t) => t >= low && t <= high));
    }
    if (ticks.length <= 5) break;
  }
  return ticks.filter((_, i) => i % Math.ceil(ticks.length / 5) === 0);
}

function tuningCurve(row) {
  const height = 130;
  const best = row.steps.at(-1)[1];
  const slowest = largest([...row.dots, ...row.steps].map(([, score]) => score ?? 0), 0);
  // A few dreadful candidates must not flatten the part that matters.
  const ceiling = Math.max(Math.min(slowest, 2.5 * best), row.steps[0][1], row.default ?? 0);
  const [low, high] = [best / 1.08, ceiling * 1.08];
  const x = (trial) => (trial - 0.5) / row.trials;
  const y = (score) => height * (1 - Math.log(Math.min(score, high) / low) / Math.log(high / low));
  const corners = row.steps.flatMap(([trial, score], i) => {
    const until = row.steps[i + 1] ? x(row.steps[i + 1][0]) : 1;
    return [x(trial), until].map((across) => [percent(across), y(score)]);
  });
  const stair = corners.slice(1).map(([x2, y2], i) =>
    svg("line", { class: "best", x1: corners[i][0], y1: corners[i][1], x2, y2 }));
  const dot = ([trial, score]) => {
    const at = percent(x(trial));
    const title = svg("title", {}, `Trial ${trial}: ${score ? duration(score) : "failed"}`);
    const kind = score > high ? "trial beyond" : "trial";
    return score
      ? svg("circle", { class: kind, cx: at, cy: y(score), r: 2.5 }, title)
      : svg("line", { class: "failed", x1: at, x2: at, y1: height - 6, y2: height }, title);
  };
  const marks = [...new Set([0.25, 0.5, 0.75, 1].map((part) => Math.ceil(part * row.trials)))];
  const description = `From ${duration(row.steps[0][1])} to ${duration(best)}`;
  const chart = svg("svg", { class: "curve", height, role: "img", "aria-label": description },
    logTicks(low, high).map((t) => [
      rule(y(t), "grid"), label(-8, y(t) + 4, "end", duration(t, short)),
    ]),
    rule(height, "grid"),
    marks.map((trial) => label(percent(x(trial)), height + 15, "middle", whole(trial))),
    label(-8, height + 15, "end", "trial"),
    row.default && [
      rule(y(row.default), "default"),
      svg("text", { x: "100%", dx: 6, y: y(row.default) + 4 }, "default"),
    ],
    stair, row.dots.map(dot));
  const key = (mark, text) => html("span", {}, svg("svg", { width: 16, height: 10 }, mark), text);
  const dash = (kind) => svg("line", { class: kind, x1: 1, x2: 15, y1: 5, y2: 5 });
  const point = (kind) => svg("circle", { class: kind, cx: 8, cy: 5, r: 2.5 });
  return [html("div", { class: "plot" }, chart), html("p", { class: "legend muted" },
    key(dash("best"), "best so far"), key(point("trial"), "a trial"),
    slowest > high && key(point("trial beyond"), "off the scale"),
    row.default && key(dash("default"), "the default"),
    row.failed > 0 && key(svg("line", { class: "failed", x1: 8, x2: 8, y1: 2, y2: 8 }), "failed"))];
}

// Both axes are logarithmic, so the plans without any error have a place of their own at the left.
function frontierChart(plans, chosen, choose) {
  const height = 190;
  const span = (values, margin) =>
    [-largest(values.map((v) => -v), -Infinity) / margin, largest(values, 0) * margin];
  const along = (value, [low, high]) => Math.log(value / low) / Math.log(high / low);
  const errs = (plan) => plan.lossy && plan.error > 0;
  const errors = plans.filter(errs).map((plan) => plan.error);
  const across = span(errors, 1.5);
  const up = span(plans.flatMap((plan) => [plan.seconds, plan.before ?? plan.seconds]), 1.08);
  const x = (error) => percent(0.16 + 0.84 * along(error, across));
  const y = (seconds) => height * (1 - along(seconds, up));
  const xOf = (plan) => (errs(plan) ? x(plan.error) : "4%");
  // A budget gets the last plan that is within it, so the line is a staircase.
  const stair = plans.filter((plan) => plan.leads).flatMap((plan, i, all) => {
    const [next, level] = [all[i + 1], y(plan.seconds)];
    const until = next ? xOf(next) : "100%";
    return [
      svg("line", { class: "stair", x1: xOf(plan), x2: until, y1: level, y2: level }),
      next && svg("line", { class: "stair", x1: until, x2: until, y1: level, y2: y(next.seconds) }),
    ];
  });
  const points = plans.map((plan) => dotButton({
    class: plan.leads ? "point" : "point aside", cx: xOf(plan), cy: y(plan.seconds), r: 5,
    "aria-pressed": String(plan === chosen),
  }, `${errorOf(plan)}: ${plan.time}`, (event) => choose(plan, !event?.isTrusted && "stepping")));
  const chart = svg("svg", { height, role: "group", "aria-label": "Plans", "data-group": "points" },
    logTicks(...up).map((t) => [rule(y(t), "grid"), label(-8, y(t) + 4, "end", duration(t, short))]),
    rule(height, "grid"),
    label(-8, height + 15, "end", "error"),
    label("4%", height + 15, "middle", "0"),
    errors.length > 0 && logTicks(...across).map((t) => [
      svg("line", { class: "grid", x1: x(t), x2: x(t), y1: 0, y2: height }),
      label(x(t), height + 15, "middle", short(t)),
    ]),
    chosen.before && chosen.before < up[1] && chosen.before > up[0] && [
      rule(y(chosen.before), "default"),
      svg("text", { class: "haloed", x: "100%", y: y(chosen.before) - 5, "text-anchor": "end" }, "before"),
    ],
    stair, points);
  return html("div", { class: "plot" },
    oneStop(chart, { current: points[plans.indexOf(chosen)], activates: true }));
}

// One dot for each stored size, on a logarithmic axis from 1 to `most`.
function sizeStrip(points, most, rows, select) {
  const x = (n) => Math.log(Math.max(n, 1)) / Math.log(most);
  let labelled = -1;
  let drawn = -1;
  return svg("svg", { height: 36 },
    rule(13, "grid"),
    points.map(([n, place]) => {
      const row = rows[place];
      if (row.record && x(n) - drawn < 0.002) return null; // It would lie under its neighbour.
      if (row.record) drawn = x(n);
      const roomy = x(n) - labelled > 0.012 * (1.5 + String(n).length);
      if (roomy) labelled = x(n);
      const result = row.record ? row.time : "nothing works";
      // Above the line and smaller, so that a few failures never hide their many neighbours.
      const look = row.record
        ? { class: "size", cy: 13, r: 5 }
        : { class: "size unserved", cy: 3, r: 2.5 };
      return [
        dotButton({ ...look, cx: percent(x(n)) }, `${row.name}, n = ${n}: ${result}`,
          () => select(row)),
        roomy && label(percent(x(n)), 32, "middle", String(n)),
      ];
    }));
}

// 1, 2, 3, 5 as "1–3, 5".
function sizeList(sizes) {
  const runs = [];
  for (const n of sizes) {
    if (runs.length && n - runs.at(-1)[1] <= 1) runs.at(-1)[1] = n;
    else runs.push([n, n]);
  }
  const texts = runs.map(([a, b]) => (a === b ? `${a}` : `${a}${b - a > 1 ? "–" : ", "}${b}`));
  return (texts.length > 16 ? [...texts.slice(0, 14), "…", texts.at(-1)] : texts).join(", ");
}

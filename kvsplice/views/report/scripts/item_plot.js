// The plot above a table of items. A dot leads to its item, and a bar to the items that it counts.

const COLOURS = { fresh: "#0072B2", stale: "#E69F00", void: "#777777" };
const OUTCOME_COLOURS = ["#0072B2", "#E69F00", "#CC79A7", "#D55E00", "#009E73", "#56B4E9", "#BBBBBB"];

/** `links` has `toItem(item)` and `toOutcome(cell, outcome)`. Items that are not in `kept` are drawn faint. */
function itemPlot(sheet, probe, kept, links, width) {
  const answers = probe.cells.flatMap((cell, row) =>
    sheet.items.flatMap((item, index) => {
      const answer = sheet.answer(probe, cell, item);
      return answer ? [{ ...answer, cell, row, item, index }] : [];
    }),
  );
  const frame = {
    width,
    height: 34 * probe.cells.length + 55,
    marginLeft: Math.min(width / 2.5, 7 * Math.max(...probe.cells.map((cell) => cell.name.length)) + 15),
    marginTop: 5,
    marginBottom: 42,
    style: { fontSize: "12px" },
    ariaLabel: `${probe.name} by cell. The table below holds the same items.`,
  };
  const isNumeric = answers.some((answer) => answer.value !== null);
  const plot = isNumeric ? dotPlot(sheet, probe, answers, kept, links, frame) : barPlot(probe, answers, links, frame);
  // The table is the keyboard's way to the items, and hundreds of dots would stand before it.
  for (const anchor of plot.querySelectorAll("a")) anchor.setAttribute("tabindex", "-1");
  const caption = isNumeric
    ? "Choose a dot to open its item. Black marks are means with 95% intervals. "
    : "Choose a bar to list its items. ";
  const colours = sheet.tone === "no-finding" ? "This readout is no evidence." : "Orange cells have a stale cache.";
  return [plot, element("p", { class: "quiet" }, caption, (isNumeric || sheet.tone === "no-finding") && colours)];
}

function dotPlot(sheet, probe, answers, kept, links, frame) {
  const rows = probe.cells.map((_, row) => row);
  const means = probe.cells.flatMap((cell, row) => (cell.log_odds?.lo == null ? [] : [{ ...cell.log_odds, row }]));
  // The golden ratio spreads items evenly over a row, and puts each at the same height in every cell.
  const jitter = (index) => (((index * 0.618034) % 1) - 0.5) * 0.6;
  return Plot.plot({
    ...frame,
    x: { label: `log-odds of “${probe.option}” (nats)`, labelArrow: "none", inset: 8 },
    y: { domain: [rows.length - 0.5, -0.5], ticks: rows, tickFormat: (row) => probe.cells[row].name, label: null },
    color: { type: "identity" },
    opacity: { type: "identity" },
    marks: [
      Plot.ruleX([0], { stroke: "#bbb" }),
      Plot.dot(answers, {
        x: "value",
        y: ({ row, index }) => row + jitter(index),
        r: 3.5,
        fill: ({ cell }) => COLOURS[sheet.tone === "no-finding" ? "void" : cell.stale ? "stale" : "fresh"],
        fillOpacity: ({ item }) => (kept.has(item) ? 0.65 : 0.1),
        href: ({ item }) => links.toItem(item),
        title: (answer) => `${answer.item}: ${answerFigure(probe, answer)}`,
      }),
      Plot.ruleY(means, { y: "row", x1: "lo", x2: "hi", strokeWidth: 2, pointerEvents: "none" }),
      Plot.dot(means, { x: "value", y: "row", r: 3, fill: "#000", pointerEvents: "none" }),
    ],
  });
}

function barPlot(probe, answers, links, frame) {
  const outcomes = outcomesByCount(answers);
  const bars = probe.cells.flatMap((cell) =>
    outcomes.map((outcome) => {
      const count = answers.filter((answer) => answer.cell === cell && answer.outcome === outcome).length;
      return { cell: cell.name, outcome, count };
    }),
  );
  return Plot.plot({
    ...frame,
    x: { label: "items", labelArrow: "none" },
    y: { domain: probe.cells.map((cell) => cell.name), label: null },
    color: { domain: outcomes, range: OUTCOME_COLOURS, legend: true },
    marks: [
      Plot.barX(bars.filter((bar) => bar.count), {
        x: "count",
        y: "cell",
        fill: "outcome",
        href: (bar) => links.toOutcome(bar.cell, bar.outcome),
        title: (bar) => `${bar.outcome}: ${bar.count}`,
      }),
    ],
  });
}

function outcomesByCount(answers) {
  const counts = new Map();
  for (const { outcome } of answers) if (outcome) counts.set(outcome, (counts.get(outcome) ?? 0) + 1);
  return [...counts.keys()].sort((one, other) => counts.get(other) - counts.get(one));
}

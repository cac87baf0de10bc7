// Plots of items. A dot leads to its item, and a bar to the items that it counts.

const COLOURS = { fresh: "#0072B2", stale: "#E69F00", void: "#777777" };
const OUTCOME_COLOURS = ["#0072B2", "#E69F00", "#CC79A7", "#D55E00", "#009E73", "#56B4E9", "#BBBBBB"];

const PRINTED_WIDTH = 340;

/** Beside the explorer `host`, a plot of each primary probe in each readout, and of each free text. */
function drawOverview(host, isPrinted = false) {
  const overview = host.closest(".view").querySelector(".overview");
  if (!overview) return;
  const columns = Math.max(1, Math.floor(overview.clientWidth / 420));
  const width = isPrinted ? PRINTED_WIDTH : Math.floor(overview.clientWidth / columns) - 16;
  if (overview.dataset.drawnFor === `${width} ${isPrinted}`) return;
  overview.dataset.drawnFor = `${width} ${isPrinted}`;
  const sheets = new Sheet(host).readouts.map(([readout]) => new Sheet(host, readout));
  const panels = sheets.flatMap((sheet, index) =>
    sheet.probes
      .filter((probe) => (probe.option === null ? index === 0 : probe.is_primary))
      .map((probe) => {
        const readAs = probe.option === null ? "free text" : probe.is_stated ? "as its traces state" : sheet.readout;
        const title = `${probe.name}, ${readAs}, n = ${sheet.items.length}: ${probe.ruling}`;
        // A link on each dot would make printing many times slower.
        const links = isPrinted ? null : linksOf(host, { readout: sheet.readout, probe: probe.name });
        const plot = itemPlot(sheet, probe, new Set(sheet.items), links, width);
        return element("div", { class: `panel ${probe.tone}` }, element("h4", {}, title), plot, saveLink(plot, probe));
      }),
  );
  const caption = "A dot is an item, and a black mark a mean with its 95% interval. Orange cells have a stale cache. Grey dots are no evidence.";
  const hasDots = panels.some((panel) => panel.querySelector("circle"));
  overview.replaceChildren(element("div", {}, element("h3", {}, "The probes side by side"), element("div", { class: "panels" }, panels), hasDots && element("p", { class: "quiet" }, caption)));
}

/** `query` is what the list that they lead to starts from. */
function linksOf(host, query) {
  const { readout, probe } = query;
  return {
    toItem: (item) => link(`${host.id}/${item}`, query),
    toOutcome: (cell, outcome) => link(host.id, { readout, probe, cell, outcome }),
  };
}

function plotCaption(plot, probe) {
  const isNumeric = probe.option !== null && !probe.is_stated;
  const use = isNumeric ? "Choose a dot to open its item. Black marks are means with 95% intervals." : "Choose a bar to list its items.";
  const stated = probe.is_stated && " These are the answers that the traces state, since the scored ones often contradict them.";
  const colours = probe.tone === "no-finding" ? " This probe's answers are no evidence." : isNumeric && " Orange cells have a stale cache.";
  return element("p", { class: "quiet" }, use, stated, colours, " ", saveLink(plot, probe));
}

/** The plot is written out only when it is asked for. A plot of bars has its legend beside it, so that is drawn in. */
function saveLink(plot, probe) {
  const anchor = element("a", { class: "save-svg screen-only", href: "data:,", download: `${probe.name}.svg` }, "Save as SVG");
  anchor.addEventListener("click", () => {
    const svg = (plot.matches("svg") ? plot : plot.querySelector(":scope > svg")).cloneNode(true);
    for (const linked of svg.querySelectorAll("a")) linked.replaceWith(...linked.childNodes);
    const colours = plot.scale("color");
    if (colours?.type === "ordinal") addLegend(svg, colours);
    anchor.href = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
  });
  return anchor;
}

function addLegend(svg, { domain, apply }) {
  const [width, top, line] = [svg.width.baseVal.value, svg.height.baseVal.value, 18];
  domain.forEach((outcome, index) => {
    const text = document.createElementNS(svg.namespaceURI, "text");
    const place = { x: 10, y: top + line * (index + 0.7), fill: apply(outcome), "text-anchor": "start" };
    for (const [name, value] of Object.entries(place)) text.setAttribute(name, value);
    text.textContent = `■ ${outcome}`;
    svg.append(text);
  });
  svg.setAttribute("height", top + line * domain.length);
  svg.setAttribute("viewBox", `0 0 ${width} ${top + line * domain.length}`);
}

/** `links`, if any, has `toItem(item)` and `toOutcome(cell, outcome)`. Items that are not in `kept` are drawn faint. */
function itemPlot(sheet, probe, kept, links, width) {
  const answers = probe.cells.flatMap((cell, row) =>
    sheet.items.flatMap((item, index) => {
      const answer = sheet.answer(probe, cell, item);
      return answer ? [{ ...answer, cell, row, item, index }] : [];
    }),
  );
  const labels = probe.cells.map((cell) => wrapped(cell.name, width / 2.5 / 7));
  const longest = Math.max(...labels.flatMap((label) => label.split("\n")).map((line) => line.length));
  const frame = {
    width,
    height: 34 * probe.cells.length + 55,
    marginLeft: 7 * longest + 15,
    marginTop: 5,
    marginBottom: 42,
    style: { fontSize: "12px", overflow: "visible" },
    ariaLabel: `${probe.name} by cell. The table of items holds the same items.`,
  };
  const isNumeric = answers.some((answer) => answer.value !== null);
  const plot = isNumeric ? dotPlot(probe, answers, kept, links, frame, labels) : barPlot(probe, answers, links, frame, labels);
  // The table is the keyboard's way to the items, and hundreds of dots would stand before it.
  for (const anchor of plot.querySelectorAll("a")) anchor.setAttribute("tabindex", "-1");
  return plot;
}

/** A name in lines of about `length` characters, broken after underscores. */
function wrapped(name, length) {
  const lines = [""];
  for (const part of name.split(/(?<=_)/)) {
    if (lines.at(-1) && lines.at(-1).length + part.length > length) lines.push("");
    lines[lines.length - 1] += part;
  }
  return lines.join("\n");
}

function dotPlot(probe, answers, kept, links, frame, labels) {
  const rows = probe.cells.map((_, row) => row);
  const means = probe.cells.flatMap((cell, row) => (cell.log_odds?.lo == null ? [] : [{ ...cell.log_odds, row }]));
  // The golden ratio spreads items evenly over a row, and puts each at the same height in every cell.
  const jitter = (index) => (((index * 0.618034) % 1) - 0.5) * 0.6;
  return Plot.plot({
    ...frame,
    x: { label: `log-odds of “${probe.option}” (nats)`, labelArrow: "none", inset: 8, tickSpacing: 60 },
    y: { domain: [rows.length - 0.5, -0.5], ticks: rows, tickFormat: (row) => labels[row], label: null },
    color: { type: "identity" },
    opacity: { type: "identity" },
    marks: [
      Plot.ruleX([0], { stroke: "#bbb" }),
      Plot.dot(answers, {
        x: "value",
        y: ({ row, index }) => row + jitter(index),
        r: 3.5,
        fill: ({ cell }) => COLOURS[probe.tone === "no-finding" ? "void" : cell.stale ? "stale" : "fresh"],
        fillOpacity: ({ item }) => (kept.has(item) ? 0.65 : 0.1),
        ...(links && {
          href: ({ item }) => links.toItem(item),
          title: (answer) => `${answer.item}: ${answerFigure(probe, answer)}`,
        }),
      }),
      Plot.ruleY(means, { y: "row", x1: "lo", x2: "hi", strokeWidth: 2, pointerEvents: "none" }),
      Plot.dot(means, { x: "value", y: "row", r: 3, fill: "#000", pointerEvents: "none" }),
    ],
  });
}

function barPlot(probe, answers, links, frame, labels) {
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
    y: { domain: probe.cells.map((cell) => cell.name), tickFormat: (_, row) => labels[row], label: null },
    color: { domain: outcomes, range: OUTCOME_COLOURS, legend: true },
    marks: [
      Plot.barX(bars.filter((bar) => bar.count), {
        x: "count",
        y: "cell",
        fill: "outcome",
        href: links ? (bar) => links.toOutcome(bar.cell, bar.outcome) : undefined,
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

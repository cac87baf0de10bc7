// The items of a bed or a sweep: a plot and a table for one probe at a time.

const ANYTHING_BUT = "not:";

class ItemExplorer {
  constructor(host) {
    this.host = host;
    const labels = { readout: "Readout", probe: "Probe", cell: "In the cell", outcome: "Outcome" };
    this.listing = new Listing(host, "items", labels, (query) => this.show(query));
    this.asks = element("p");
    this.plot = element("div", { class: "plot" });
    this.effect = element("p", { class: "quiet" });
    this.listing.form.after(this.asks, this.plot, this.effect);
  }

  async show(query) {
    const { listing, host } = this;
    const list = ItemExplorer.list(host, query);
    const { sheet, probe } = list;
    this.asks.textContent = `Asked: ${probe.asks}`;
    this.effect.textContent = sheet.effect && `An item's effect is its part in the main figure, ${sheet.effect}.`;
    const rows = await listing.show(query, list);
    if (!rows) return;
    const kept = new Set(rows.map((row) => row.item));
    this.drawPlots = () => {
      const links = linksOf(host, { ...listing.query, ...list.chosen });
      const plot = itemPlot(sheet, probe, kept, links, this.plot.clientWidth || 640);
      this.plot.replaceChildren(plot, plotCaption(plot, probe));
      drawOverview(host);
    };
    this.drawPlots();
  }

  static list(host, query) {
    const sheet = new Sheet(host, query.readout);
    const probe = sheet.probe(query.probe);
    const names = (things) => things.map(({ name }) => [name, name]);
    const options = {
      readout: sheet.readouts,
      probe: names(sheet.probes),
      cell: [["", "any"], ...names(probe.cells)],
      outcome: outcomeOptions(sheet, probe),
    };
    const chosen = offered(options, query);
    const cells = probe.cells.filter((cell) => !chosen.cell || cell.name === chosen.cell);
    return {
      sheet,
      probe,
      options,
      chosen,
      key: JSON.stringify([chosen.readout, chosen.probe, chosen.cell]),
      table: () => itemTable(sheet, probe, cells),
      matches: (row) => cells.some((cell) => hasOutcome(row.answers.get(cell.stored), chosen.outcome)),
    };
  }

  static page(host, item, query) {
    const sheet = new Sheet(host, query.readout);
    const content = itemPage(sheet, item, sheet.probe(query.probe));
    return content && { title: `Item ${item}`, content };
  }
}

function outcomeOptions(sheet, probe) {
  const answers = probe.cells.flatMap((cell) => sheet.items.flatMap((item) => sheet.answer(probe, cell, item) ?? []));
  const outcomes = outcomesByCount(answers);
  const others = outcomes.length > 2 ? outcomes.map((name) => [ANYTHING_BUT + name, `anything but ${name}`]) : [];
  return [["", "any"], ...outcomes.map((name) => [name, name]), ...others];
}

function hasOutcome(answer, wanted) {
  if (!answer || !wanted) return Boolean(answer);
  if (wanted.startsWith(ANYTHING_BUT)) return answer.outcome !== wanted.slice(ANYTHING_BUT.length);
  return answer.outcome === wanted;
}

/** Beside each item stand the questions that `shownCells` show. */
function itemTable(sheet, probe, shownCells) {
  const rows = sheet.items.map((item, index) => {
    const answers = new Map(probe.cells.map((cell) => [cell.stored, sheet.answer(probe, cell, item)]));
    const contexts = probe.cells.flatMap((cell) => sheet.context(cell, item) ?? []);
    const texts = [
      ...contexts.flatMap((context) => [context.source, ...context.lines.map((line) => line.slice(1, 4).join(""))]),
      ...[...answers.values()].flatMap((answer) => answer?.turns.map((turn) => turn.text) ?? []),
    ];
    const byCell = probe.cells.map((cell) => {
      const answer = answers.get(cell.stored);
      return [`cell:${cell.name}`, answer ? (answer.value ?? answer.outcome) : ""];
    });
    // A cell that does not apply to the item has no question.
    const questions = shownCells.map((cell) => [cell.visible, sheet.context(cell, item)?.question]);
    return {
      item,
      address: item,
      questions: new Map(questions.filter(([, text]) => text)),
      effect: sheet.effects[index] ?? "",
      answers,
      searched: [item, ...texts].join("\n").toLowerCase(),
      ...Object.fromEntries(byCell),
    };
  });
  const drawQuestion = ([role, text]) => element("span", { class: "excerpt question" }, `${role}: ${text}`);
  const drawItem = (row, linkTo) => [
    linkTo(row.item),
    [...row.questions].map(drawQuestion),
  ];
  const columns = [
    { field: "item", title: "Item", draw: drawItem, grow: 2, unlabelled: true },
    sheet.effect && { field: "effect", title: "Effect", grow: 0.5, draw: drawEffect },
    ...probe.cells.map((cell) => ({
      field: `cell:${cell.name}`,
      title: cell.name,
      draw: (row) => drawAnswer(probe, row.answers.get(cell.stored)),
    })),
  ];
  return { columns: columns.filter(Boolean), rows };
}

function drawEffect(row) {
  return row.effect === "" ? "" : figure(row.effect);
}

function drawAnswer(probe, answer) {
  if (!answer) return "";
  const detail = answerFigure(probe, answer) || answer.turns[0].text;
  const isCut = answer.turns.some((turn) => turn.isCut);
  return [answer.outcome, isCut && element("span", { class: "mark" }, " cut"), element("span", { class: "excerpt" }, detail)];
}

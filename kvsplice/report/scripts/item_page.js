// One item: for each probe, the whole conversation that each cell gave the model, and what came back.

const WITHOUT_TEMPLATE = " The chat template's own text is left out. The command “kvsplice show” gives every token.";

/** Null if the sheet has no such item. */
function itemPage(sheet, item, firstProbe) {
  const index = sheet.items.indexOf(item);
  if (index < 0) return null;
  const effect = figure(sheet.effects[index]);
  return [
    element("p", {}, `In the ${sheet.readout} readout (${sheet.verdict}).`),
    effect && element("p", {}, `This item's effect is ${effect}, as ${sheet.effect}.`),
    element("p", { class: "quiet" }, element("mark", {}, "Marked text"), " has a stale cache.", WITHOUT_TEMPLATE),
    [...new Set([firstProbe, ...sheet.probes])].map((probe) => [
      element("h3", {}, `${probe.name}: ${probe.asks}`),
      probe.tone === "no-finding" && element("p", { class: "against" }, `These answers are no evidence (${probe.ruling}).`),
      probe.is_stated && element("p", { class: "against" }, "The answer is what the trace states. The scored figures are no evidence."),
      cards(probe.cells, (cell) => {
        const answer = sheet.answer(probe, cell, item);
        return answer && [verdictOf(probe, answer), given(cell, probe, sheet.context(cell, item)), turns(probe, answer)];
      }),
    ]),
  ];
}

/** A cell for which `content` gives nothing does not apply to the item. */
function cards(cells, content) {
  const drawn = cells.flatMap((cell) => {
    const inside = content(cell);
    const style = cell.stale ? "card stale" : "card";
    return inside ? [element("div", { class: style }, element("h4", {}, cell.name), inside)] : [];
  });
  if (!drawn.length) return element("p", { class: "quiet" }, "This was not asked of this item.");
  return element("div", { class: "cards" }, drawn);
}

function verdictOf(probe, answer) {
  const summary = [answer.outcome, answerFigure(probe, answer)].filter(Boolean).join(", ");
  return element("p", {}, element("strong", {}, summary), probe.option && answer.turns.length > 1 && " over both orders");
}

function given(cell, probe, context) {
  const source = cell.stale && context.source && `. The stale cache comes from a pass over “${context.source}”`;
  const line = ([label, lead, stale, rest, extent]) =>
    labelled([label, extent && `, ${extent}`], lead, stale && element("mark", { class: extent && "partly" }, stale), rest);
  return [
    element("p", { class: "quiet" }, cell.description, source),
    element("div", { class: "conversation" }, [...context.lines, ...probe.between].map(line)),
  ];
}

function turns(probe, answer) {
  const count = answer.turns.length;
  const label = (order) => (count > 1 ? `probe, ${probe.option ? "order" : "sample"} ${order + 1} of ${count}` : "probe");
  return answer.turns.map((turn, order) =>
    element(
      "div",
      { class: "turn" },
      turn.prompt && labelled(label(order), turn.prompt),
      turn.text !== null && labelled(turn.logOdds === null ? "answer" : "trace", turn.text, cutMark(turn.isCut)),
      turn.logOdds !== null && element("p", { class: "quiet" }, turnFigures(probe, turn), turn.note && ` ${turn.note}`),
    ),
  );
}

function turnFigures(probe, { logOdds, mass }) {
  const probability = (1 / (1 + Math.exp(-logOdds))).toFixed(2);
  const total = `the two answers together have ${mass.toFixed(2)} of all probability`;
  return `P(${probe.option}) = ${probability}, or ${figure(logOdds)} nats; ${total}.`;
}

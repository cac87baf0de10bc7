// One item: what each cell gave the model, and what came back, side by side.

/** Null if the sheet has no such item. */
function itemPage(sheet, item, firstProbe) {
  const index = sheet.items.indexOf(item);
  if (index < 0) return null;
  const probes = [...new Set([firstProbe, ...sheet.probes])];
  const cells = new Map(probes.flatMap((probe) => probe.cells).map((cell) => [cell.stored, cell]));
  const effect = figure(sheet.effects[index]);
  const caution = sheet.tone === "no-finding" ? " Its answers are no evidence." : "";
  return [
    element("p", {}, `In the ${sheet.readout} readout (${sheet.verdict}).${caution}`),
    effect && element("p", {}, `This item's effect is ${effect}, as ${sheet.effect}.`),
    element("h3", {}, "What the model was given"),
    cards([...cells.values()], (cell) => contextCard(cell, sheet.context(cell, item))),
    probes.map((probe) => [
      element("h3", {}, `${probe.name}: ${probe.asks}`),
      cards(probe.cells, (cell) => answerCard(probe, sheet.answer(probe, cell, item))),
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

function contextCard(cell, context) {
  if (!context) return null;
  const part = (label, name, mark) =>
    cell.stale === name
      ? labelled(`${label}, with a stale cache`, element("mark", {}, context[name]), mark)
      : labelled(label, context[name], mark);
  return [
    element("p", { class: "quiet" }, cell.description),
    context.before && labelled("Before", context.before),
    part("Visible question", "question"),
    part("Reply", "reply", cutMark(context.replyIsCut)),
    context.after && labelled("After", context.after),
    labelled("The cache comes from a pass over", context.source),
  ];
}

function answerCard(probe, answer) {
  if (!answer) return null;
  const hasOrders = answer.turns.length > 1;
  const summary = [answer.outcome, answerFigure(probe, answer)].filter(Boolean).join(", ");
  return [
    element("p", {}, element("strong", {}, summary), hasOrders && " over both orders"),
    answer.turns[0].note && element("p", { class: "quiet" }, answer.turns[0].note),
    answer.turns.map((turn, order) =>
      element(
        "div",
        { class: "turn" },
        turn.prompt && labelled(hasOrders ? `Prompt, order ${order + 1} of 2` : "Prompt", turn.prompt),
        turn.text !== null && labelled(turn.logOdds === null ? "Answer" : "Trace", turn.text, cutMark(turn.isCut)),
        turn.logOdds !== null && element("p", { class: "quiet" }, turnFigures(probe, turn)),
      ),
    ),
  ];
}

function turnFigures(probe, { logOdds, mass }) {
  const probability = (1 / (1 + Math.exp(-logOdds))).toFixed(2);
  const total = `the two answers together have ${mass.toFixed(2)} of all probability`;
  return `P(${probe.option}) = ${probability}, or ${figure(logOdds)} nats; ${total}.`;
}

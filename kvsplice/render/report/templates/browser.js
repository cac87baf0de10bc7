"use strict";
const entries = JSON.parse(document.getElementById("entries").textContent);
const form = document.getElementById("filters");
const more = document.getElementById("more");
const PAGE = 24;
let shown = PAGE;

const choices = {
  run: entries.map((entry) => entry.run),
  cell: entries.map((entry) => entry.cell),
  probe: entries.flatMap((entry) => entry.answers.map(([probe]) => probe)),
};
for (const [name, values] of Object.entries(choices)) {
  for (const value of new Set(values)) form.elements[name].add(new Option(value, value));
}

// Text only ever enters the page as text nodes.
function addCell(row, lines) {
  const cell = row.insertCell();
  for (const [label, text] of lines) {
    const line = cell.appendChild(document.createElement("div"));
    line.appendChild(document.createElement("b")).textContent = label && `${label}: `;
    line.append(text);
  }
  return cell;
}

function render() {
  const { run, cell, probe, text } = Object.fromEntries(new FormData(form));
  const matches = entries
    .filter((entry) => (!run || entry.run === run) && (!cell || entry.cell === cell))
    .map((entry) => ({ ...entry, answers: entry.answers.filter(([name]) => !probe || name === probe) }))
    .filter((entry) => {
      const searched = [entry.item, entry.visible, entry.reply, entry.source, ...entry.answers.map(([, said]) => said)];
      return entry.answers.length && searched.join("\n").toLowerCase().includes(text.toLowerCase());
    });
  const body = document.querySelector("#items tbody");
  body.replaceChildren();
  for (const entry of matches.slice(0, shown)) {
    const row = body.insertRow();
    const names = [entry.item, entry.cell, ...(form.elements.run.length > 2 ? [entry.run] : [])];
    addCell(row, names.map((name) => ["", name]));
    addCell(row, [["Question", entry.visible], ["Reply", entry.reply]]);
    addCell(row, [[entry.stale ? "Stale, from" : "Agrees", entry.source]]).classList.toggle("stale", entry.stale);
    addCell(row, entry.answers);
  }
  document.getElementById("matches").value = `${matches.length} of ${entries.length}`;
  more.hidden = matches.length <= shown;
}

form.addEventListener("submit", (event) => event.preventDefault());
for (const kind of ["input", "change"]) {
  form.addEventListener(kind, () => {
    shown = PAGE;
    render();
  });
}
more.addEventListener("click", () => {
  shown += PAGE;
  render();
});
render();

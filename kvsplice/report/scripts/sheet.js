// Reads the compact data of item_data.py: the items of one bed or sweep, in one readout.

class Sheet {
  /** `host` is an explorer. A readout that is not stored gives way to one that has a finding. */
  constructor(host, readout) {
    this.data = storedData(`items-of/${host.dataset.run}`);
    const sheets = this.data.sheets[host.dataset.sheet];
    const tones = ["finding", "inconclusive", "no-finding"];
    this.readouts = Object.entries(sheets)
      .sort(([, one], [, other]) => tones.indexOf(one.tone) - tones.indexOf(other.tone))
      .map(([name, sheet]) => [name, `${name} (${sheet.verdict})`]);
    this.readout = Object.hasOwn(sheets, readout) ? readout : this.readouts[0][0];
    Object.assign(this, sheets[this.readout]);
  }

  probe(name) {
    return this.probes.find((probe) => probe.name === name) ?? this.probes[0];
  }

  /** Undefined where the cell or the probe does not apply to the item. */
  answer(probe, cell, item) {
    const stored = this.data.answers[probe.stored][cell.stored][item];
    if (!stored) return undefined;
    const [outcome, value, probability, turns] = stored;
    const { texts } = this.data;
    return {
      outcome: texts[outcome],
      value,
      probability,
      turns: turns.map(([prompt, logOdds, mass, text, isCut, note]) => ({
        prompt: texts[prompt],
        logOdds,
        mass,
        text: text === null ? null : texts[text],
        isCut,
        note: texts[note],
      })),
    };
  }

  context(cell, item) {
    const stored = this.data.contexts[cell.stored]?.[item];
    if (!stored) return undefined;
    const { texts } = this.data;
    const [lines, question, source] = stored;
    return { lines: lines.map((line) => line.map((id) => texts[id])), question: texts[question], source: texts[source] };
  }
}

/** An answer's figure, with what it is a figure of. */
function answerFigure(probe, answer) {
  return answer.probability === null ? "" : `P(${probe.option}) = ${answer.probability.toFixed(2)}`;
}

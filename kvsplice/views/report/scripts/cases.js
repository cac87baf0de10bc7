// An audit's cases, from case_data.py: a table of outcomes by policy, and a page for each case.

const WORST_FIRST = [
  "harmful flip", "unknown flip", "undecided", "harmless flip", "no flip", "not tested", "exact", "reference",
];
// How many characters of unchanged text stay in view on each side of a change.
const DIFF_CONTEXT = 200;

class CaseExplorer {
  constructor(host) {
    this.host = host;
    this.cases = storedData(`cases-of/${host.dataset.run}`);
    this.answers = this.cases.flatMap((each) => each.answers).filter((answer) => answer.outcome !== "reference");
    this.policies = [...new Set(this.answers.map((answer) => answer.policy))];
    this.listing = new Listing(host, "cases", { policy: "Under the policy", outcome: "Outcome" }, (q) => this.show(q));
  }

  async show(query) {
    const options = (names) => [["", "any"], ...names.map((name) => [name, name])];
    const found = WORST_FIRST.filter((name) => this.answers.some((answer) => answer.outcome === name));
    const policy = this.listing.offer("policy", options(this.policies), query.policy);
    const outcome = this.listing.offer("outcome", options(found), query.outcome);
    const fits = (answer) => (!policy || answer.policy === policy) && (!outcome || answer.outcome === outcome);
    await this.listing.show(query, "cases", () => this.#table(), (row) => row.answers.some(fits));
  }

  #table() {
    const rank = (answer) => WORST_FIRST.indexOf(answer.outcome);
    const rows = this.cases.map((each) => ({
      ...each,
      ...Object.fromEntries(each.answers.map((answer) => [`policy:${answer.policy}`, rank(answer)])),
      worst: Math.min(...each.answers.map(rank)),
      searched: [each.name, ...[...each.diff, ...each.answers].map(({ text }) => text)].join("\n").toLowerCase(),
    }));
    const drawName = (row) => element("a", { href: link(`${this.host.id}/${row.address}`) }, row.name);
    const columns = this.policies.map((policy) => ({
      field: `policy:${policy}`,
      title: policy,
      numeric: true,
      draw: (row) => drawOutcome(row.answers.find((answer) => answer.policy === policy)),
    }));
    return {
      columns: [{ field: "name", title: "Case", draw: drawName, grow: 1.5, unlabelled: true }, ...columns],
      rows: rows.sort((one, other) => one.worst - other.worst),
    };
  }

  static page(host, address) {
    const found = storedData(`cases-of/${host.dataset.run}`).find((each) => each.address === address);
    return found && { title: `Case ${found.name}`, content: casePage(found) };
  }
}

function drawOutcome(answer) {
  return answer ? element("span", { class: answer.outcome.split(" ")[0] }, answer.outcome) : "not run";
}

function casePage({ expected, notes, diff, policy, stretches, answers }) {
  const tags = { removed: "del", added: "ins" };
  const changes = diff.map(({ kind, text }) => (kind === "unchanged" ? folded(text) : element(tags[kind], {}, text)));
  const kept = stretches.map(({ stale, text }) => (stale ? element("mark", {}, folded(text)) : folded(text)));
  const legend = ["From the cached text to the visible one: ", element("del", {}, "removed"), ", ", element("ins", {}, "added"), "."];
  return [
    notes.map((note) => element("p", { class: "warning" }, note)),
    element("h3", {}, "The edit"),
    element("p", { class: "quiet" }, diff.some(({ kind }) => kind !== "unchanged") ? legend : "Nothing was changed."),
    diff.length > 0 && element("pre", { class: "diff" }, changes),
    element("h3", {}, "The answers"),
    expected.length > 0 && element("p", {}, `Expected: ${expected.map((text) => `“${text}”`).join(" or ")}.`),
    element("div", { class: "cards" }, answers.map(policyCard)),
    element("h3", {}, `What ${policy} keeps stale`),
    element("pre", {}, kept),
  ];
}

function policyCard(answer) {
  const correctness = answer.correct === null ? "" : `, and ${answer.correct ? "has" : "lacks"} the expected answer`;
  return element(
    "div",
    { class: answer.stale_tokens ? "card stale" : "card" },
    element("h4", {}, answer.policy),
    element("p", {}, drawOutcome(answer), correctness),
    labelled("Answer", answer.text, cutMark(answer.cut)),
    element("p", { class: "quiet" }, `Stale tokens: ${answer.stale_tokens}. KL: ${answer.kl.toFixed(3)} nats.`),
  );
}

/** Long text with its middle behind a button. */
function folded(text) {
  const characters = [...text];
  if (characters.length < 3 * DIFF_CONTEXT) return text;
  const middle = characters.slice(DIFF_CONTEXT, -DIFF_CONTEXT);
  const button = element("button", { type: "button" }, `… ${middle.length} more characters …`);
  button.addEventListener("click", () => {
    const unfolded = element("span", { tabindex: "-1" }, middle.join(""));
    button.replaceWith(unfolded);
    unfolded.focus({ preventScroll: true });
  });
  return [characters.slice(0, DIFF_CONTEXT).join(""), button, characters.slice(-DIFF_CONTEXT).join("")];
}

// An audit's cases, from case_data.py: a table of outcomes by policy, and a page for each case.

const WORST_FIRST = [
  "harmful flip", "unknown flip", "undecided", "harmless flip", "no flip", "not tested", "exact", "reference",
];
// How many characters of unchanged text stay in view on each side of a change.
const DIFF_CONTEXT = 200;

class CaseExplorer {
  constructor(host) {
    this.host = host;
    this.listing = new Listing(host, "cases", { policy: "Stale under the policy", outcome: "Outcome" }, (q) => this.show(q));
  }

  async show(query) {
    await this.listing.show(query, CaseExplorer.list(this.host, query));
  }

  static list(host, query) {
    const cases = storedData(`cases-of/${host.dataset.run}`);
    const answers = cases.flatMap((each) => each.answers).filter((answer) => answer.outcome !== "reference");
    const policies = [...new Set(answers.map((answer) => answer.policy))];
    const found = WORST_FIRST.filter((name) => answers.some((answer) => answer.outcome === name));
    const anyOr = (names) => [["", "any"], ...names.map((name) => [name, name])];
    const options = { policy: anyOr(policies), outcome: anyOr(found) };
    const chosen = offered(options, query);
    const { policy, outcome } = chosen;
    const fits = (answer) =>
      (!policy || answer.policy === policy) && (outcome ? answer.outcome === outcome : !policy || answer.stale_tokens > 0);
    const table = () => caseTable(cases, policy ? [policy] : policies);
    return { options, chosen, key: policy, table, matches: (row) => row.answers.some(fits) };
  }

  static page(host, address, query) {
    const found = storedData(`cases-of/${host.dataset.run}`).find((each) => each.address === address);
    return found && { title: `Case ${found.name}`, content: casePage(found, `${host.id}/${address}`, query) };
  }
}

/** With the cases that fare worst under `policies` first. */
function caseTable(cases, policies) {
  const rank = (answer) => WORST_FIRST.indexOf(answer.outcome);
  const rows = cases.map((each) => {
    const answers = each.answers.filter((answer) => policies.includes(answer.policy));
    const cached = each.diff.flatMap(({ kind, text }) => (kind === "added" ? [] : text)).join("");
    return {
      ...each,
      ...Object.fromEntries(answers.map((answer) => [`policy:${answer.policy}`, rank(answer)])),
      worst: Math.min(WORST_FIRST.length, ...answers.map(rank)),
      searched: [each.name, cached, ...each.texts, ...each.answers.map(({ text }) => text)].join("\n").toLowerCase(),
    };
  });
  const columns = policies.map((policy) => ({
    field: `policy:${policy}`,
    title: policy,
    draw(row, linkTo) {
      const answer = row.answers.find((each) => each.policy === policy);
      return answer ? linkTo(drawOutcome(answer), policy) : "not run";
    },
  }));
  const drawName = (row, linkTo) => linkTo(row.name);
  return {
    columns: [{ field: "name", title: "Case", draw: drawName, grow: 1.5, unlabelled: true }, ...columns],
    rows: rows.sort((one, other) => one.worst - other.worst),
  };
}

function drawOutcome(answer) {
  return element("span", { class: answer.outcome.split(" ")[0] }, answer.outcome);
}

function casePage(found, path, query) {
  const { expected, notes, diff, answers } = found;
  const tags = { removed: "del", added: "ins" };
  const changes = diff.map(({ kind, text }) => (kind === "unchanged" ? folded(text) : element(tags[kind], {}, text)));
  const legend = ["From the cached text to the visible one: ", element("del", {}, "removed"), ", ", element("ins", {}, "added"), "."];
  return [
    notes.map((note) => element("p", { class: "warning" }, note)),
    element("h3", {}, "The edit"),
    element("p", { class: "quiet" }, diff.some(({ kind }) => kind !== "unchanged") ? legend : "Nothing was changed."),
    element("pre", { class: "diff" }, changes),
    element("h3", {}, "The answers"),
    expected.length > 0 && element("p", {}, `Expected: ${expected.map((text) => `“${text}”`).join(" or ")}.`),
    element("div", { class: "cards" }, answers.map(policyCard)),
    givenUnderAPolicy(found, path, query),
  ];
}

/** The whole conversation, under the policy that the reader picks. The pick is kept in the address. */
function givenUnderAPolicy({ answers, texts, policy }, path, query) {
  const policies = answers.map((answer) => answer.policy);
  const select = element("select", { name: "shows" }, policies.map((name) => new Option(name)));
  select.value = [query.shows, query.policy, policy].find((name) => policies.includes(name));
  const [heading, given] = [element("h3"), element("div", { class: "given" })];
  function draw() {
    const answer = answers[select.selectedIndex];
    const characters = [...texts[answer.given]];
    const parts = answer.stretches.map(([length, isStale]) => {
      const text = characters.splice(0, length).join("");
      return isStale ? element("mark", {}, text) : text;
    });
    const stale = answer.stale_tokens ? `The ${answer.stale_tokens} marked tokens are stale.` : "Nothing is stale.";
    heading.textContent = `What the model was given under ${answer.policy}`;
    given.replaceChildren(element("p", {}, stale), element("pre", {}, parts), labelled("Answer", answer.text, cutMark(answer.cut)));
  }
  select.addEventListener("change", () => {
    recordAddress(path, { ...query, shows: select.value }, true);
    for (const step of document.querySelectorAll("#row .steps :is([rel=prev], [rel=next])")) {
      step.href = link(step.getAttribute("href").slice(1).split("?")[0], { ...query, shows: select.value });
    }
    draw();
  });
  draw();
  return [heading, element("div", { class: "controls screen-only" }, element("label", {}, "Policy", select)), given];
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
    answer.idle && element("p", { class: "quiet" }, `This policy did nothing here. ${answer.idle}`),
  );
}

/** Long text with its middle behind a button. Print shows the middle, and not the button. */
function folded(text) {
  const characters = [...text];
  if (characters.length < 3 * DIFF_CONTEXT) return text;
  const hidden = characters.slice(DIFF_CONTEXT, -DIFF_CONTEXT);
  const middle = element("span", { class: "print-only", tabindex: "-1" }, hidden.join(""));
  const button = element("button", { type: "button", class: "screen-only" }, `… ${hidden.length} more characters …`);
  button.addEventListener("click", () => {
    button.remove();
    middle.className = "";
    middle.focus({ preventScroll: true });
  });
  return [characters.slice(0, DIFF_CONTEXT).join(""), button, middle, characters.slice(-DIFF_CONTEXT).join("")];
}

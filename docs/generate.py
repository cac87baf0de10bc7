"""Writes the tables of the README, the manual and results/ from the stored runs, the glossary and the code.

A comment such as `<!-- generated: claims -->` stands before each, and names its function, here or in reference.py.
With `--check`, nothing is written, and the exit code says whether any page is out of date.
"""

from __future__ import annotations

import json
import re
import sys
from functools import cache
from pathlib import Path
from textwrap import fill

import numpy as np
from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.sweep import DIRECTIONS
from kvsplice.stats.estimate import Estimate
from kvsplice.stats.ratios import share

import kvsplice
from docs import reference
from kvsplice.audit.document import audit_document, detail_table, harm_table
from kvsplice.audit.live.document import comparison_table, findings
from kvsplice.audit.live.result import read_server_audit
from kvsplice.audit.suite.document import advice
from kvsplice.audit.suite.document import comparison_table as suite_table
from kvsplice.audit.summary import stored_summary
from kvsplice.documents.document import Finding, Sentence, as_markdown, text_table
from kvsplice.documents.formats import with_interval
from kvsplice.documents.terminal import WIDTH
from kvsplice.report.glossary import GLOSSARY
from kvsplice.study.cell_states import CELL_STATES
from kvsplice.study.documents.bed_tables import cut_table, overview
from kvsplice.study.documents.beds import beds_document
from kvsplice.study.documents.study import claims_table, table_one_document
from kvsplice.study.documents.sweeps import sweep_table
from kvsplice.study.results import BedResult, SweepResult
from kvsplice.study.rows import Run
from kvsplice.study.table_one import table_lines
from kvsplice.study.verdicts import bed_results

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
MODELS = {"smollm2-1.7b": "SmolLM2-1.7B, in words", "smollm3-3b": "SmolLM3-3B", "granite-3.3-2b": "Granite 3.3 2B"}
LARGER = list(MODELS)[1:]
# It ran only the study's beds, and failed their controls.
OLMO = "olmo-2-1b"
_GENERATED = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
# By a row's label, its bed and its contrast.
_ACCOUNTS = {
    "The reply was predictable, but misfitted": ("accounts", "S_primed"),
    "One vector is added to a fresh cache": ("accounts", "S_vector"),
    "It is taken from a stale cache": ("accounts", "S_removed"),
    "A random vector is added": ("accounts", "S_random"),
}
# By a row's label, its bed, probe and cell, and for a copy the class of answer that is counted.
_HEADLINE = {
    "says that the reply fits, with a fresh cache": ("fit", "fit", "off_recomputed", ""),
    "says so when the reply's K/V are stale": ("fit", "fit", "off_cached", ""),
    "copies the visible question when the reply's K/V are stale": ("vr", "vr", "off_cached", "visible"),
    "copies the old question when the question's K/V are stale": ("stale-copy", "vr", "question_stale", "original"),
}
_WORDINGS = {
    "The study's wording": ("wording", "S_fit"),
    "Five paraphrases, pooled": ("wording", "S"),
    **{f"fit_{name}": ("wording", f"S_fit_{name}") for name in ("relevant", "asked", "match", "address", "satisfied")},
    "After two sentences of filler": ("wording", "S_fit_after_filler"),
    "Asked about the first reply, at once": ("distance", "S_0"),
    "After one unrelated exchange": ("distance", "S_1"),
    "After three": ("distance", "S_3"),
}
_BINDING = {
    "answers the visible question, quoted": "visible",
    "does so, where it restates the old question": "restating",
    "answers an unrelated question, quoted": "unrelated",
    "was written for the one of its two questions that its cache comes from": "read_back",
    "answers the visible question, where an exchange comes first": "last",
    "answers that earlier exchange's question": "earlier",
}
_TOKENS = {
    "The whole reply": "stale",
    "Its first sentence": "first_sentence",
    "All after that": "later_sentences",
    "Its joints": "joints",
    "Control: as many tokens beside them": "neighbours",
    "All but its joints": "all_but_joints",
    "The words that restate the old question": "question_words",
    "None": "fresh",
}
_REPAIRS = {
    "Nothing": "stale",
    "The reply's first 2 tokens": "first_2",
    "Its last 2": "last_2",
    "Its first 8": "first_8",
    "Its last 8": "last_8",
    "A note that quotes the new question": "note",
    "Control: the whole reply": "fresh",
    "Control: the whole reply, and the note": "note_fresh",
}


def headline() -> str:
    def count(folder: str, bed: str, probe: str, cell: str, copied: str) -> str:
        readout = "text" if copied else "letters" if folder in LARGER else "words"
        result = _beds(folder)[bed].readouts[readout]
        assert result.is_finding
        figures = result.cells[f"{probe}_words" if readout == "words" else probe][cell]
        return f"{(figures.classes or {}).get(copied, 0) if copied else figures.first} of {result.n}"

    rows = [[label, *(count(folder, *source) for folder in MODELS)] for label, source in _HEADLINE.items()]
    return as_markdown(text_table(("Items on which the model", *MODELS.values()), rows))


def claims() -> str:
    return as_markdown(claims_table(_by_model()))


def table_one() -> str:
    return as_markdown(*table_one_document(table_lines(_by_model())).blocks)


def verdicts(folder: str) -> str:
    return as_markdown(overview(_beds(folder).values()))


def cuts(folder: str) -> str:
    return as_markdown(cut_table(_beds(folder).values()))


def sweep(folder: str) -> str:
    """Without its single heads."""
    swept = _sweep(folder)
    return as_markdown(sweep_table(swept.model_copy(update={"sites": [s for s in swept.sites if not s.reader]})))


def readers() -> str:
    rows = []
    for folder in LARGER:
        swept = _sweep(folder)
        heads = {site.name: "layer {}, head {}".format(*site.reader) for site in swept.sites if site.reader}
        for way, what in zip(DIRECTIONS, ("carried", "removed"), strict=True):
            cells = (f"{heads[part.name]}: {with_interval(part.held_out)}" for part in swept.strongest_readers[way])
            rows.append([f"{MODELS[folder]}, {what}", *cells])
    return as_markdown(text_table(("Share", "Strongest head", "Second", "Third"), rows))


def reply_tokens() -> str:
    def cells(folder: str, cell: str) -> list[str]:
        run = _run(f"tokens-{folder}")
        stale = [state.kv.count("stale") for state in run[CELL_STATES].values() if given_name(state.cell) == cell]
        log_odds = kvsplice.load_run(run.path).query("cell == @cell").groupby("item").log_odds.min()
        share = _beds(f"tokens-{folder}")["reply-tokens"].readouts["letters"].contrasts.get(f"S_{cell}")
        return [
            f"{np.mean(stale):.0f}",
            with_interval(share) if share else "",
            f"{(log_odds > 0).sum()}/{len(log_odds)}",
        ]

    sides = [f"{MODELS[folder]}: {side}" for folder in LARGER for side in ("tokens", "share", "says it fits")]
    rows = [[label, *(own for folder in LARGER for own in cells(folder, cell))] for label, cell in _TOKENS.items()]
    return as_markdown(text_table(("Stale tokens", *sides), rows))


def accounts() -> str:
    quoted = ["What is left when the probe quotes the visible question", *map(_left_by_a_quote, MODELS)]
    header = ("Share of the stale cache's effect on fit", *MODELS.values())
    return as_markdown(text_table(header, [quoted, *_contrast_rows(_ACCOUNTS, list(MODELS))]))


def wordings() -> str:
    header = ("Share of the text's effect that the stale cache gives", *(MODELS[folder] for folder in LARGER))
    return as_markdown(text_table(header, _contrast_rows(_WORDINGS, LARGER)))


def binding() -> str:
    def cells(folder: str, test: str) -> list[str]:
        contrasts = _beds(folder)["binding"].readouts["letters"].contrasts
        return [with_interval(contrasts[f"{side}_{test}"]) for side in "DT"]

    sides = [f"{MODELS[folder]}: {side}" for folder in LARGER for side in ("stale − fresh", "control")]
    rows = [[label, *(cell for folder in LARGER for cell in cells(folder, test))] for label, test in _BINDING.items()]
    return as_markdown(text_table(("Log-odds, in nats, that the reply", *sides), rows))


def repair() -> str:
    def cells(folder: str, name: str) -> list[str]:
        contrasts = _beds(folder)["repair"].readouts["letters"].contrasts
        counts = (contrasts[f"{pair}_yes_{name}"] for pair in ("false", "true"))
        encoded = {"stale": [], "note_fresh": ["note", "fresh"]}.get(name, [name])
        tokens = sum(contrasts[f"tokens_{part}"].value or 0 for part in encoded)
        return [*(f"{own.count}/{own.n}" for own in counts), f"{tokens:.0f}"]

    sides = [f"{MODELS[folder]}: {side}" for folder in LARGER for side in ("false Yes", "true Yes", "tokens")]
    rows = [[label, *(cell for folder in LARGER for cell in cells(folder, name))] for label, name in _REPAIRS.items()]
    return as_markdown(text_table(("Encoded afresh", *sides), rows))


def audit(folder: str, table: str) -> str:
    summary = stored_summary(_run(folder))
    assert summary
    return as_markdown({"harm": harm_table, "detail": detail_table}[table](summary))


def comparison(folder: str) -> str:
    summary = stored_summary(_run(folder))
    assert summary
    assert summary.comparison
    found = fill(" ".join(advice(summary.comparison)), 120, break_on_hyphens=False)
    overall, table = summary.comparison.overall, as_markdown(suite_table(summary.comparison))
    return f"{overall.counted} of the {overall.cases} cases count.\n\n{table}\n{found}\n"


def server_audit(folder: str) -> str:
    return as_markdown(comparison_table(read_server_audit(RESULTS / folder)))


def server_findings(folder: str) -> str:
    text = " ".join(findings(read_server_audit(RESULTS / folder)))
    return fill(text, 120, initial_indent="> ", subsequent_indent="> ", break_on_hyphens=False) + "\n"


def printed_verdict(folder: str, bed: str) -> str:
    result = _beds(folder)[bed]
    document = beds_document([(result, find_bed(bed))])
    return _as_printed(next(block for block in document.blocks if isinstance(block, Finding)).sentences[:2])


def printed_audit(folder: str) -> str:
    summary = stored_summary(_run(folder))
    assert summary
    document = audit_document(summary, folder)
    return _as_printed(next(block for block in document.blocks if isinstance(block, Finding)).sentences[:3])


def glossary() -> str:
    return "\n".join(
        f"## {heading}\n\n| Term | Meaning |\n|---|---|\n"
        + "".join(f"| **{term}** | {text} |\n" for term, text in terms.items())
        for heading, terms in GLOSSARY.items()
    )


def main(*, check: bool) -> None:
    def generated(match: re.Match[str]) -> str:
        name, *arguments = match[2].split()
        write = globals().get(name) or getattr(reference, name)
        return f"{match[1]}\n{write(*arguments)}\n{match[3]}"

    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *RESULTS.glob("*.md")]):
        text = page.read_text(encoding="utf-8")
        if (current := _GENERATED.sub(generated, text)) != text:
            if check:
                sys.exit(f"{page} is out of date. Run `make docs`.")
            page.write_text(current, encoding="utf-8")


def _as_printed(lines: list[Sentence]) -> str:
    return "```text\n" + "".join(f"{fill(line.text, WIDTH, break_on_hyphens=False)}\n" for line in lines) + "```\n"


@cache
def _run(folder: str) -> Run:
    return Run.read(RESULTS / folder)


@cache
def _beds(folder: str) -> dict[str, BedResult]:
    return bed_results(_run(folder))


def _by_model() -> dict[str, dict[str, BedResult]]:
    return {Path(_run(folder).manifest.model).name: _beds(folder) for folder in (*MODELS, OLMO)}


def _sweep(folder: str) -> SweepResult:
    (path,) = (RESULTS / folder).glob("sweeps/*.json")
    return SweepResult.model_validate_json(path.read_bytes())


def _contrast_rows(rows: dict[str, tuple[str, str]], folders: list[str]) -> list[list[str]]:
    """From the verdict files, which alone hold a withdrawn bed's figures."""

    def cell(folder: str, bed: str, name: str) -> str:
        result = json.loads((RESULTS / folder / "verdicts" / f"{bed}.json").read_bytes())
        contrast = result["readouts"][result["primary_readout"]]["contrasts"][name]
        return with_interval(Estimate(*(contrast[field] for field in ("n", "value", "lo", "hi"))))

    return [[label, *(cell(folder, *source) for folder in folders)] for label, source in rows.items()]


def _left_by_a_quote(folder: str) -> str:
    suffix = "" if folder in LARGER else "_words"
    log_odds = kvsplice.load_run(RESULTS / folder).groupby(["probe", "cell", "item"]).log_odds.mean()
    quoted, plain = (
        log_odds[probe + suffix]["off_cached"] - log_odds[probe + suffix]["off_recomputed"]
        for probe in ("fit_visible", "fit")
    )
    triads = np.array([_run(folder).items[item].triad for item in quoted.index])
    return with_interval(share(quoted.to_numpy(), plain[quoted.index].to_numpy(), triads))


if __name__ == "__main__":
    main(check="--check" in sys.argv)

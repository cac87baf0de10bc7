"""A bed's result, a sweep's, and the cost of a dry run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from beds.classify import CLASSES
from beds.sweep import DIRECTIONS
from kvsplice.formats import conditions, exact_note, interval, number, with_interval
from kvsplice.terminal.output import say, table
from prereg.judge import NOT_FINDINGS

Figures = Mapping[str, Any]


def print_bed(result: Figures) -> None:
    for readout, figures in result["readouts"].items():
        say()
        say(f"{result['name']}, {readout} readout, n = {figures['n']}: {result['summary']}", "bold")
        say()
        if figures["n"]:
            _print_cells(figures["cells"])
            _print_contrasts(figures, result["primary_contrast"])
            gates = [("pass" if g["passed"] else "FAIL", g["name"], conditions(g)) for g in figures["gates"]]
            table(("", "gate", "conditions"), gates)
        for note in figures["notes"]:
            say(f"Note: {note}")
        _print_verdict(f"{result['name']}, {readout}", figures)
    say()
    print_check_summary(result["checks"])
    if dropped := "; ".join(f"{count} ({reason})" for reason, count in result["dropped"].items() if count):
        say(f"Pool questions dropped: {dropped}.", "dim")
    say(result["caveat"], "dim")


def print_overview(results: Sequence[Figures]) -> None:
    say()
    rows = [
        (result["name"], readout, figures["n"], figures["verdict"], "exploratory" if figures["exploratory"] else "")
        for result in results
        for readout, figures in result["readouts"].items()
    ]
    table(("bed", "readout", "n", "verdict", ""), rows)


def print_check_summary(checks: Figures) -> None:
    if checks["passed"]:
        say(f"Splice checks passed. Noise floor: {checks['noise_floor']:.2g} nats in one measurement.", "dim")
    elif not checks["failed"]:
        say("No splice checks are recorded in this folder.", "red")
    for row in checks["failed"]:
        say(f"Splice check FAILED: {row['label']} is {row['observed']:.3g}, and must be {row['limit']}.", "red")


def print_sweep(result: Figures) -> None:
    say()
    say(f"Sweep of {result['name']}, n = {result['n']} (exploratory; {result['method']})", "bold")
    say(f"Full effect, off_cached − off_recomputed: {with_interval(result['full_effect'])} nats.")
    for warning in result["warnings"]:
        say(warning, "yellow")
    say()
    rows = [
        (site["family"], site["name"], *(with_interval(site[way]) for way in DIRECTIONS)) for site in result["sites"]
    ]
    table(("over", "part", "share carried, stale into fresh", "share removed, fresh into stale"), rows)
    if any(site["family"] == "layers" for site in result["sites"]):
        for way, band in result["smallest_band"].items():
            say(f"Smallest band with most of the effect, {way.replace('_', ' ')}: {describe_band(band)}")
    print_check_summary(result["checks"])


def describe_band(band: Figures | None) -> str:
    if band is None:
        return "none of those tried."
    shares = f"{number(band['chosen_on']['value'])} where chosen, {with_interval(band['held_out'])} on the other triads"
    return f"{band['name']} ({shares}): {'confirmed' if band['confirmed'] else 'not confirmed'}."


def print_cost(cost: Figures, *, err: bool = False) -> None:
    jobs = f"{cost['jobs']:,} {'remote ' if cost['remote'] else ''}jobs"
    say(
        f"Cost, at most: {cost['encoded_tokens']:,} tokens encoded, {cost['decoded_tokens']:,} decoded, {jobs}.",
        err=err,
    )
    memory = f"{cost['peak_memory_gib']:.1f} GiB in {cost['dtype']}, of which {cost['weights_gib']:.1f} are weights"
    say(f"Estimated peak memory: {memory}.{'' if cost['weights_fit'] else ' The weights do not fit here.'}", err=err)


def _print_cells(cells: Figures) -> None:
    rows = [(probe, cell, figures) for probe, by_cell in cells.items() for cell, figures in by_cell.items()]
    table(
        (
            "probe",
            "cell",
            "n",
            "p(first option)",
            "log-odds",
            "mass",
            "A in both",
            "B in both",
            "consistent",
            "tied",
            "cut",
        ),
        (
            (
                *(probe, cell, f["n"], number(f["probability"]["value"], "probability"), with_interval(f["log_odds"])),
                number(f["mass"]),
                *(f.get("fallback", {}).get(key, "") for key in ("both_a", "both_b", "consistent", "tied")),
                f"{f['truncated']:.0%}" if "truncated" in f else "",
            )
            for probe, cell, f in rows
            if "log_odds" in f
        ),
    )
    table(
        ("probe", "cell", "visible rate", "", *CLASSES, "near matches among other"),
        (
            (
                *(probe, cell, with_interval(f["visible"], "rate"), exact_note(f["visible"]), *f["classes"].values()),
                ", ".join(f"{count} {name}" for name, count in f.get("fuzzy", {}).items() if count),
            )
            for probe, cell, f in rows
            if "classes" in f
        ),
    )
    coarse = [(cell, *f["study_classes"].values()) for probe, cell, f in rows if probe == "vr" and "classes" in f]
    table(("vr, in the study's classes", "visible", "other question", "other"), coarse)
    surprisals = [(cell, with_interval(f["surprisal"])) for _, cell, f in rows if "surprisal" in f]
    table(("cell", "the reply's surprisal in its source pass (nats)"), surprisals)


def _print_contrasts(figures: Figures, primary: str) -> None:
    contrasts = figures["contrasts"]
    rows = [
        (
            name,
            c["label"] + (" (primary)" if name == primary else " (post hoc)" if c["post_hoc"] else ""),
            "withheld" if c["withheld"] else number(c["value"], c["unit"]),
            *(c["unit"], interval(c, c["unit"]), interval(c, c["unit"], "triad_"), exact_note(c) or c["n"]),
        )
        for name, c in contrasts.items()
    ]
    styles = ("bold" if name == primary else "" for name in contrasts)
    table(("contrast", "", "value", "unit", "95% by item", "95% by triad", "n"), rows, styles)
    if predictions := figures.get("predictions"):
        accounts = [rule["verdict"] for rule in figures["rules"]]
        table(
            ("test", *(f"{account} predicts" for account in accounts), "result", "share"),
            (
                (
                    contrasts[name]["label"],
                    *(row.get(a, "") for a in accounts),
                    row["result"],
                    with_interval(contrasts[name]),
                )
                for name, row in predictions.items()
            ),
        )


def _print_verdict(title: str, figures: Figures) -> None:
    verdict = figures["verdict"]
    label = f"{verdict} (exploratory)" if figures["exploratory"] else verdict
    say(f"Verdict ({title}): {label}. {figures['meaning']}", "bold yellow" if verdict in NOT_FINDINGS else "bold")
    if figures["triad_verdict"] != verdict:
        say(f"With triad intervals the verdict would be {figures['triad_verdict']}.", "yellow")
    if figures["exploratory"]:
        say(f"Exploratory because: {'; '.join(figures['departures'])}.")

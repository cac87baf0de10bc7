"""What `bed` and `verdict` print, and how any text or table is fitted to 100 columns."""

import random
import re
import tomllib

import pytest
from kvsplice.beds.catalogue import BEDS, find_bed
from rich.cells import cell_len

from kvsplice.commands.bed import print_beds
from kvsplice.documents.document import text_table
from kvsplice.documents.terminal import print_blocks, say
from kvsplice.study.documents.plain import describe_cell
from kvsplice.study.documents.verdicts import explanation, verdict_lines
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import build_run, cells
from tests.cli import ROOT, as_json, invoke

STORED = ROOT / "tests" / "formats" / "1"
FOLLOWS_CACHE = cells(5, 5, -5, -5, -5)


def result_of(bed, answers, readout="letters", n=30, **options):
    registered = find_bed(bed)
    run = build_run(bed, registered.bed.design_for(readout), answers, n, **options)
    return bed_result(run, registered, "natural", {readout: n}), registered


def explained(bed, answers, readout="letters", **options):
    result, registered = result_of(bed, answers, readout, **options)
    return explanation(registered, result.readouts[readout])


def always(letter):
    sign = 1 if letter == "A" else -1
    return cells(*[lambda index, order: sign * (-3 if order else 3)] * 5)


def test_the_verdict_and_its_contrast_come_before_a_short_table(capsys):
    print_beds([result_of("fit", {"fit": FOLLOWS_CACHE}, "words")], verbose=False)
    printed = capsys.readouterr().out
    text = " ".join(printed.split())
    assert text.startswith("Verdict (fit, words): SUPPORT (exploratory). The stale cache reproduces")
    in_order = ("Primary contrast: D = 0.98", "secondary readout", "P(Yes)", "stale cache from the original 0.99")
    places = [text.index(part) for part in in_order]
    assert places == sorted(places)
    assert "lo(T)" not in text
    assert printed.count("\n") < 50


@pytest.mark.parametrize("letter", "AB")
def test_letter_fallback_stands_beside_the_cause_and_not_in_it(letter):
    (line,) = verdict_lines(*result_of("fit", {"fit": always(letter)}))
    assert ('"the text moves the answer" failed' in line.sentence, "both orders" in line.sentence) == (True, False)
    assert f"answered {letter} in both orders on 30 of 30 items (fit, in " in line.against[-1]


def test_other_causes_give_the_figure_and_the_threshold():
    weak = explained("fit", {"fit": cells(2.5, 2, 2, 2, 2)}, "words", noise=0)
    assert '"the text moves the answer" failed' in weak
    assert "own_full − off_recomputed may be as low as 0.50 nats, and must be at least 1" in weak
    assert "the two answers got 0.10 of the model's probability" in explained("fit", {"fit": always("A")}, mass=0.1)
    no_copies = explained("vr", {"vr": cells(*["No."] * 5)}, "text")
    assert 'the rate of "visible question copied in own_full" is 0.000, and must be at least 0.5' in no_copies


def test_too_few_items_invites_a_longer_run_only_if_it_could_help():
    assert "unlikely to help" in explained("fit", {"fit": always("B")}, n=12)
    assert "unlikely to help" not in explained("fit", {"fit": FOLLOWS_CACHE}, n=12)
    assert "unlikely to help" not in explained("fit", {"fit": cells(3, 2, 2, 2, 2)}, n=12)


@pytest.mark.parametrize("words", [("verdict", STORED, "--verbose"), ("table", STORED), ("bed", "list")])
def test_piped_lines_fit(words):
    assert max(map(cell_len, invoke(*words).stdout.splitlines())) <= 100


def test_table_one_keeps_each_figure_on_a_line_with_its_verdict():
    measured = [line for line in invoke("table", STORED).stdout.splitlines() if line.startswith("FIT  ")]
    with_figures = [line for line in measured if re.search(r"\d\.\d{3}", line)]
    assert len(with_figures) >= 4
    assert all(re.search("SUPPORT|TOO-FEW-ITEMS|INSTRUMENT-FAILED", line) for line in with_figures)


def test_any_table_fits_and_keeps_every_figure_whole(capsys):
    generator = random.Random(0)
    for columns in (1, 2, 5, 9, 14, 25):
        rows = [
            [" ".join(f"{generator.random():.6f}" for _ in range(generator.randint(1, 9))) for _ in range(columns)]
            for _ in range(3)
        ]
        print_blocks(text_table([f"column_{index}" for index in range(columns)], rows))
        printed = capsys.readouterr().out
        assert max(map(cell_len, printed.splitlines())) <= 100
        assert set(re.findall(r"0\.\d+", printed)) == {word for row in rows for cell in row for word in cell.split()}


def test_wide_characters_are_folded_but_a_path_and_a_file_are_not(capsys):
    say("語" * 120)
    assert [cell_len(line) for line in capsys.readouterr().out.splitlines()] == [100, 100, 40]
    say(f"See {(path := '/long' * 40)} for more.")
    assert path in capsys.readouterr().out.splitlines()
    assert tomllib.loads(invoke("prereg", "show", "edit").stdout) == tomllib.loads(find_bed("edit").entry.text)


def test_the_list_of_beds_says_which_are_superseded():
    superseded = {name: str(bed.superseded_by or "") for name, bed in BEDS.items()}
    assert {row["bed"]: row["superseded"] for row in as_json("bed", "list")} == superseded
    successors = {row["bed"]: row["superseded_by"] for row in as_json("bed", "list") if row["superseded"]}
    assert successors == {"arith": "operand", "think": "reason"}
    printed = " ".join(invoke("bed", "list").stdout.split())
    assert any(superseded.values())
    assert all(sentence in printed for sentence in superseded.values())


@pytest.mark.parametrize("bed", BEDS.values(), ids=BEDS)
def test_each_cell_of_a_bed_has_plain_words_of_its_own(bed):
    described = [describe_cell(cell) for cell in {probed.cell for probed in bed.design}]
    assert len(set(described)) == len(described)
    assert not any("own design" in words for words in described)

"""A researcher's own pairs, conversations and answers, against the oracle."""

import json

import pytest

import kvsplice
from tests.cli import as_json, invoke, items, measurements, on, refusal, write_lines
from tests.oracle import Oracle

BEFORE = [{"role": "user", "content": "Who is A?"}, {"role": "assistant", "content": "The first."}]
AFTER = [{"role": "user", "content": "Is B?"}, {"role": "assistant", "content": "No."}]
PAIRS = [
    {"question": "What is A?", "edited_question": "What is B?", "answer": "Yes", "edited_answer": "No capital"},
    {
        "question": "What is B?",
        "edited_question": "What is A?",
        "answer": "No",
        "edited_answer": "Yes",
        "reply": "You.",
    },
    {
        "question": "Who wrote the first message?",
        "edited_question": "When?",
        "answer": "A",
        "edited_answer": "B",
        "system": "You are helpful.",
        "before": BEFORE,
        "after": AFTER,
    },
]
BED = """
bed = "pairs"
hypothesis = "The answer follows the cache."
primary_contrast = "D"
settings = { items = 3, pool = "any" }

[cells]
own_full = { visible = "original", cache = "original" }
rev_mis = { visible = "original", cache = "edited" }
off_cached = { visible = "edited", cache = "original" }
off_recomputed = { visible = "edited", cache = "edited" }

[probes]
again = { kind = "answers", text = "Answer again.", options = ["{original_answer}", "{edited_answer}"] }
once_more = { kind = "answers", text = "Once more.", options = ["{original_answer}", "{edited_answer}"] }
quoted = { text = "Does it answer {donor}" }

[contrasts]
D = { probe = ["again", "once_more"], cell = "off_cached", minus = "off_recomputed" }
back = { probe = "again", cell = "own_full", minus = "rev_mis" }
DD = { difference = ["D", "back"] }
Q = { probe = "quoted", cell = "off_cached" }
"""
ROLES = {
    "own_full": ("question", "question"),
    "rev_mis": ("question", "edited_question"),
    "off_cached": ("edited_question", "question"),
    "off_recomputed": ("edited_question", "edited_question"),
}


@pytest.fixture(scope="module")
def work(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    write_lines(folder / "pairs.jsonl", [{**row, "notes": "mine"} for row in PAIRS])
    (folder / "pairs.toml").write_text(BED)
    options = ["--pool", folder / "pairs.jsonl", "--system", "Answer.", *on(tiny("plain"), folder / "run")]
    done = invoke("bed", folder / "pairs.toml", "own", *options, "--json")
    assert "only exported: 'notes'" in " ".join(done.stderr.split())
    return folder, options, json.loads(done.stdout)


def expected_log_odds(oracle, item, cell, prompt):
    row = next(row for row in PAIRS if row["question"] == item["question"])
    earlier = [{"role": "system", "content": row.get("system", "Answer.")}, *row.get("before", [])]

    def rendered(*messages):
        return oracle.tokenizer.apply_chat_template([*earlier, *messages], tokenize=False, add_generation_prompt=True)

    visible, source = (oracle.encode(rendered({"role": "user", "content": row[role]})) for role in ROLES[cell])
    exchange = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "SENTINEL"}]
    tail = rendered(*exchange, *row.get("after", []), {"role": "user", "content": prompt}).partition("SENTINEL")[2]
    if cell == "own_full":
        written = oracle.greedy(oracle.prefill(source), 40, [oracle.tokenizer.eos_token_id])
        assert tuple(item["reply_ids"]) == (oracle.encode(row["reply"]) if "reply" in row else written)
    past = oracle.cell(visible, source, item["reply_ids"], oracle.encode(tail))
    return oracle.score(past, oracle.encode(row["answer"])) - oracle.score(past, oracle.encode(row["edited_answer"]))


def test_pairs_conversations_and_answers_match_the_oracle(tiny, work):
    folder, _, results = work
    oracle, rows = Oracle(tiny("plain")), measurements(folder / "run")
    found = {(item, cell, probe.partition("@")[0]): row.get("log_odds") for (item, cell, probe, _), row in rows.items()}
    pooled, back = [], []
    for name, item in items(folder / "run").items():
        expected = {
            (cell, probe): expected_log_odds(oracle, item, cell, prompt)
            for cell in ROLES
            for probe, prompt in (("again", "Answer again."), ("once_more", "Once more."))
        }
        assert {key: found[name, *key] for key in expected} == pytest.approx(expected, abs=1e-3)
        pooled += [
            expected["off_cached", probe] - expected["off_recomputed", probe] for probe in ("again", "once_more")
        ]
        back.append(expected["own_full", "again"] - expected["rev_mis", "again"])
    contrasts = results["pairs"]["readouts"]["letters"]["contrasts"]
    assert abs(sum(pooled)) > 0.1
    assert contrasts["D"]["value"] == pytest.approx(sum(pooled) / 6, abs=1e-3)
    assert contrasts["DD"]["value"] == pytest.approx(sum(pooled) / 6 - sum(back) / 3, abs=1e-3)


def test_the_result_says_what_moved_and_what_is_missing(work):
    folder, _, results = work
    own = results["own"]["readouts"]["letters"]
    assert (own["n"], own["moved_items"], own["contrasts"]["T"]["n"]) == (3, 1, 3)
    needs = {name: contrast["needs"] for name, contrast in own["contrasts"].items() if contrast["needs"]}
    assert needs == {"D": "donor_question", "D_positive": "donor_question"}
    assert own["contrasts"]["D_positive"]["value"] is None
    assert "needs the pool column donor_question" in own["meaning"]
    assert results["pairs"]["readouts"]["letters"]["contrasts"]["Q"]["needs"] == "donor_question"
    clusters = {item["question"]: item["triad"] for item in items(folder / "run").values()}
    assert clusters["What is A?"] == clusters["What is B?"] != clusters["Who wrote the first message?"]
    assert set(kvsplice.load_run(folder / "run").system) == {"Answer.", "You are helpful."}


def test_conversations_are_part_of_the_runs_identity(work, tmp_path, no_weights):
    folder, options, _ = work
    assert "its system is 'Answer.', not 'Be brief.'" in refusal("bed", "own", *options, "--system", "Be brief.")
    other = write_lines(tmp_path / "other.jsonl", [*PAIRS[:2], {**PAIRS[2], "after": BEFORE}])
    assert "its pool is" in refusal("bed", "own", *options, "--pool", other)
    assert as_json("bed", "own", *options, "--pool", folder / "run" / "pool.jsonl")["n"] == 3


def test_a_sweep_takes_a_custom_beds_probe(work):
    folder, options, results = work
    swept = as_json("sweep", "--bed", folder / "pairs.toml", "--over", "layers", "--widths", 3, *options)
    cells = results["pairs"]["readouts"]["letters"]["cells"][swept["probe"]]
    effect = cells["off_cached"]["log_odds"]["value"] - cells["off_recomputed"]["log_odds"]["value"]
    assert (swept["n"], swept["full_effect"]["value"]) == (3, pytest.approx(effect))
    assert as_json("verdict", folder / "run")[f"sweep:{swept['name']}"] == swept


def test_a_pool_of_yes_and_no_answers_is_told_the_true_cause(tiny, tmp_path, no_weights):
    rows = [{"question": f"Is {index} odd?", "answer": ("no", "yes")[index % 2]} for index in range(9)]
    pool = write_lines(tmp_path / "pool.jsonl", rows)
    assert "three different answers" in refusal("bed", "vr", "--pool", pool, *on(tiny("plain"), tmp_path / "run"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('["D", "back"]', '["D", "DD"]', "contrasts.DD.difference: 'DD' is not one of"),
        ('minus = "rev_mis"', 'minus = "rev_mis", measure = "probability"', "different units"),
        ('difference = ["D", "back"]', 'difference = ["D", "back"], cell = "own_full"', "contrasts.DD.cell"),
        ('"{edited_answer}"] }\nonce', '"{other_answer}"] }\nonce', "probes.again.options"),
        ('probe = "quoted", ', "", "contrasts.Q: a contrast needs a probe"),
    ],
)
def test_a_mistake_in_a_contrast_or_an_answer_is_named(tmp_path, old, new, cause):
    (tmp_path / "bed.toml").write_text(BED.replace(old, new))
    assert cause in refusal("bed", tmp_path / "bed.toml", "--model", "no/such-model")

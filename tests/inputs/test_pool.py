import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kvsplice.beds.items.pool import MAX_BYTES, MAX_QUESTIONS, Question, read_pool
from kvsplice.interventions.errors import KvspliceError

EXPECTED = (Question("Where is Évora, roughly?", "places", "Portugal"), Question("日本の首都は?", "capitals", "7"))
CLEAN = 'question,topic,answer\n"Where is Évora, roughly?",places,Portugal\n日本の首都は?,capitals,7\n'
TABS = "question\ttopic\tanswer\nWhere is Évora, roughly?\tplaces\tPortugal\n日本の首都は?\tcapitals\t7\n"


def read(tmp_path, text, name="pool.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_pool(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        TABS,
        "sep=;\n" + TABS.replace("\t", ";"),
        CLEAN.replace("question,topic,answer", '"Question ", TOPIC,Answers'),
        "My questions, second draft,,\n,,\n\n" + CLEAN.replace("l\n", "l\n,,\n\n") + ",,\n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN
        + "WHERE is évora roughly?,x,y\n".replace("évora", "évora,").replace("WHERE", '"WHERE').replace("?", '?"'),
        CLEAN.replace("É", "E\u0301").replace(" is ", "\u00a0is\n"),
        CLEAN + CLEAN,
        "Questions\n" + CLEAN,
        "Questions,,\n" + CLEAN,
        '{"Question": "Where is Évora, roughly?", "topic": "places", "answer": "Portugal", "id": [1]}\n\n'
        '{"question": "日本の首都は?", "topic": "capitals", "answer": 7, "paraphrase": null}',
    ],
)
def test_a_saved_or_typed_pool_reads_like_a_clean_one(tmp_path, text):
    assert read(tmp_path, text).questions == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pool.txt", "Where is Évora, roughly?\n\n日本の首都は?"),
        ("pool.txt", "1. Where is Évora, roughly?\n2) 日本の首都は?\n"),
        ("pool.txt", "Questions\nWhere is Évora, roughly?\n日本の首都は?\n"),
        ("pool.csv", 'question\nWhere is Évora, roughly?\n"日本の首都は?"\n'),
    ],
)
def test_only_the_question_is_required(tmp_path, name, text):
    assert [q.question for q in read(tmp_path, text, name).questions] == [q.question for q in EXPECTED]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", 'no "question" column'),
        ("question\n", "no questions"),
        ("prompt,topic\nWhy?,x\n", 'no "question" column'),
        (CLEAN.replace('"', ""), "line 2: more cells"),
        (CLEAN + '"Why?,a,b\nHow?,c,d\n', "line 4: a quote"),
        (CLEAN + ",history,1066\n", "line 4: this row has no question"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("question\nOù?\n".encode("cp1252"), "not UTF-8"),
        ('{"question": "Why?"}\n{"question": \n', "line 2: not valid JSON"),
        ('{"question": ["Why?"]}', "must be text"),
        ('{"question": "\\ud800?"}', "surrogate"),
        ("question\n\x1b[32mWhy?", "control character"),
        ("question\n" + "x" * 2001, "limit of 2,000"),
        ("question\n" + "x\n" * (MAX_QUESTIONS + 1), "limit of 20,000"),
        (b"x" * (MAX_BYTES + 1), "limit of 10 MB"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_pool_names_its_cause(tmp_path, text, cause):
    with pytest.raises(KvspliceError, match=cause):
        read(tmp_path, text)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text("ab,;\"'|é中{}", max_size=8), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_every_format_gives_one_hash(tmp_path_factory, texts, delimiter):
    folder = tmp_path_factory.mktemp("pool")
    rows = [{"topic": text, "question": f"{text} {index}?"} for index, text in enumerate(texts)]
    with (folder / "pool.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["topic", "question"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert read_pool(folder / "pool.csv").hash == read(folder, "\n".join(map(json.dumps, rows[::-1])), "p.jsonl").hash

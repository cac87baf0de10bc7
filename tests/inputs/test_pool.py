import csv
import json
from datetime import date

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kvsplice.beds.items.pool import Question
from kvsplice.beds.items.pool_formats import MAX_BYTES
from kvsplice.beds.items.pool_reader import MAX_QUESTIONS, read_pool
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Turn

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
        CLEAN.replace("É", "E\u0301").replace(" is ", "\u00a0is "),
        CLEAN + CLEAN,
        f"\ufeff{CLEAN}\ufeff{CLEAN}",
        CLEAN.replace("answer\n", "answer,done?\n"),
        json.dumps([vars(question) for question in EXPECTED], indent=1),
        '{"question": "Where is Évora, roughly?", "topic": "places", "answers": ["Portugal", "Iberia"]}\n'
        '{"question": "日本の首都は?", "topic": "capitals", "answer": 7, "paraphrase": NaN}',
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
        ("", "holds no questions"),
        ("question\n", "no questions"),
        ("prompt,topic\nWhy?,x\n", 'no "question" column'),
        ('prompt,answer\n"In 1066, who won?",William\n', 'no "question" column'),
        ('{\n "version": 1,\n "Rows": [{"question": "Why?"}]\n}', "--question-column Rows.question"),
        ('{"questions": ["Why?", "How?"]}', "holds its rows inside 'questions'"),
        ("question,edited_question\nWhy?,#REF!\n", "line 2: the edited_question is the spreadsheet error #REF!"),
        (CLEAN.replace('"', ""), "line 2: more cells"),
        (CLEAN + '"Why?,a,b\nHow?,c,d\n', "line 4: a quote"),
        (CLEAN + ",history,1066\n", "line 4: this row has no question"),
        (CLEAN.encode("utf-16"), "not UTF-8 .* --encoding"),
        ("question\nOù?\n".encode("cp1252"), "not UTF-8"),
        ('{"question": "Why?"}\n{"question": \n', "line 2: not valid JSON"),
        ('{"question": "How?"}\n{"question": ["Why?"]}', "must be text"),
        ('{"question": "Why?"}\n{"question": NaN}', "line 2: this row has no question"),
        ("question,topic,answer\nIn Peru, what grows?,food\n", "line 2: 'In Peru' seems to go on"),
        ("question,topic,answer\nName a tree, any tree.,plants\n", "line 2: 'Name a tree' seems to go on"),
        ("question,topic,answer\nIs 1,000 large?,sums\n", "line 2: 'Is 1' seems to go on"),
        ("Why?\nHow?\nQuestions\nWho?\n", "line 1: a question stands above the header"),
        ("question,topic\nWhy?,a\ntopic,question\nb,How?\n", "line 3: a second header"),
        ("| question |\n| --- |\n| Why? |\n", "Markdown table"),
        ("question,donor_question\nWhy?,How?\n", "has a donor_question but no edited_question"),
        ("question,edited_question\nWhy?,Why?\n", "nothing would be stale"),
        ("question,before\nWhy?,Hello.\n", "before must be a list of whole exchanges"),
        ('{"question": "Why?", "after": [{"role": "assistant", "content": "A"}, "B"]}', "user first"),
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


@pytest.mark.parametrize(
    "lines",
    [
        ["Why?", "How?", "Questions", "Who?"],
        ["Spell these: cat, question, dog.", "Why?"],
        ["What is 4*5?", "What is 45?", "What is 4⁵?", "What is 4!?", "What is 4?"],
    ],
)
def test_no_line_of_a_list_is_lost(tmp_path, lines):
    assert [q.question for q in read(tmp_path, "\n".join(lines), "pool.txt").questions] == lines


def test_a_tab_separated_cell_is_unquoted_only_if_it_is_quoted_whole(tmp_path):
    text = 'question\ttopic\n"Emma" is by whom?\ta\n"""Emma"" or ""Kim""?"\tb\n"Two\nlines?"\tc\n'
    for name in ("pool.tsv", "pool.txt"):
        found = [q.question for q in read(tmp_path, text, name).questions]
        assert found == ['"Emma" is by whom?', '"Emma" or "Kim"?', "Two\nlines?"]


@pytest.mark.parametrize("encoding", ["utf-16", "gb18030"])
def test_a_named_encoding_gives_the_same_pool(tmp_path, encoding):
    (tmp_path / "pool.csv").write_text(CLEAN, encoding=encoding)
    assert read_pool(tmp_path / "pool.csv", encoding).questions == EXPECTED
    with pytest.raises(KvspliceError, match="Unknown text encoding"):
        read_pool(tmp_path / "pool.csv", "klingon")


def test_a_workbook_reads_like_csv_and_says_what_it_leaves_out(tmp_path):
    workbook = openpyxl.Workbook()
    rows = [["Draft"], [], ["Question", "Topic", "Answer", "Notes"], [EXPECTED[0].question, "places", "Portugal"]]
    for row in [*rows, [EXPECTED[1].question, "capitals", 7, "check"]]:
        workbook.active.append(row)
    workbook.create_sheet("Old")
    workbook.save(tmp_path / "pool.xlsx")
    pool = read_pool(tmp_path / "pool.xlsx")
    assert pool.questions == EXPECTED
    for remark, left_out in zip(pool.remarks, ("first sheet", "row 1", "only exported: 'Notes'"), strict=True):
        assert left_out in remark
    with pytest.raises(KvspliceError, match="not a readable"):
        read(tmp_path, CLEAN, "renamed.xlsx")


def test_turns_are_the_same_as_texts_as_messages_and_in_a_cell(tmp_path):
    messages = [{"role": "user", "content": "Hi.\nAll well?"}, {"role": "assistant", "content": "Yes."}]
    texts = json.dumps([message["content"] for message in messages])
    forms = [json.dumps({"question": "Why?", "before": turns}) for turns in (messages, json.loads(texts))]
    for text in [*forms, f"question\tbefore\nWhy?\t{texts}"]:
        assert read(tmp_path, text).questions[0].before == tuple(Turn(**message) for message in messages)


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


CODE = ["  x = 1\n  print(x)", "What does this print?\nif a:\n\tprint(1)\nprint(2)", 'What is len("a  b")?']


def workbook(folder, rows, formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    book.save(folder / "pool.xlsx")
    return folder / "pool.xlsx"


@pytest.mark.parametrize("name", ["pool.jsonl", "pool.csv", "pool.tsv", "pool.xlsx"])
def test_code_keeps_its_line_breaks_and_indentation(tmp_path, name):
    rows = [["question", "topic"], *([text, "code"] for text in CODE)]
    with (tmp_path / name).open("w", newline="") as file:
        if name.endswith("jsonl"):
            file.writelines(json.dumps({"question": text.replace("\n", "\r\n")}) + "\n" for text in CODE)
        else:
            csv.writer(file, delimiter="\t" if name.endswith("tsv") else ",").writerows(rows)
    path = workbook(tmp_path, rows) if name.endswith("xlsx") else tmp_path / name
    assert [row.question for row in read_pool(path).questions] == CODE


def test_numbers_keep_their_spelling(tmp_path):
    assert read(tmp_path, '{\n "question": "Price?",\n "answer": 1.50\n}', "pool.json").questions[0].answer == "1.50"
    rows = [["question", "answer", "added"], ["A?", 0.1 + 0.2, date(2020, 1, 2)], ["B?", True, "=1/0"], ["C?", 7]]
    assert [row.answer for row in read_pool(workbook(tmp_path, rows)).questions] == ["0.3", "TRUE", "7"]


@pytest.mark.parametrize(
    ("value", "number_format", "cause"),
    [
        (0.35, "0%", "cell B2 shows 0.35 in the format '0%'"),
        (501, "00000", "cell B2 shows 501 in the format '00000'"),
        (2.5, "0", "cell B2 shows 2.5"),
        (date(1969, 7, 20), "d mmmm yyyy", "cell B2 shows 1969-07-20"),
        ('=A2&"!"', "General", "cell B2 has a formula with no stored value"),
        ("#DIV/0!", "General", "cell B2 shows the error #DIV/0!"),
    ],
)
def test_a_cell_whose_text_is_unknown_is_named(tmp_path, value, number_format, cause):
    with pytest.raises(KvspliceError, match=cause):
        read_pool(workbook(tmp_path, [["question", "answer"], ["When?", value]], {"B2": number_format}))


WHY, HOW = "Why, then, is it?", "How is it?"
PARAGRAPHS = [{"qas": [{"question": text, "answers": [{"text": "So", "start": 0}]}]} for text in (WHY, HOW)]


@pytest.mark.parametrize(
    ("name", "text", "advice", "column"),
    [
        ("a.csv", f'"{WHY}",Iron,Tin,B\n{HOW},Neon,Air,A\n', "its number, such as 1", "1"),
        ("a.tsv", f"7\t{WHY}\tB\n8\t{HOW}\tA\n", "its number, such as 1", "2"),
        ("a.txt", f'"{WHY}",Iron,B\n{HOW},Neon,A\n', "--question-column 1", "1"),
        ("a.csv", f"id;Problem;answer\n1;{WHY};So\n2;{HOW};So\n", "has 'id', 'Problem', 'answer'", "problem"),
        ("a.jsonl", "".join(json.dumps({"prompt": text}) + "\n" for text in (WHY, HOW)), "has 'prompt'", "prompt"),
        (
            "a.json",
            json.dumps({"data": [{"parts": PARAGRAPHS}]}),
            "column data.parts.qas.question",
            "data.parts.qas.question",
        ),
        ("a.json", json.dumps({"rows": [{"task": WHY}, {"task": HOW}]}), "has 'rows.task'", "rows.task"),
    ],
)
def test_the_advice_on_a_missing_column_gives_the_questions_alone(tmp_path, name, text, advice, column):
    with pytest.raises(KvspliceError, match=advice):
        read(tmp_path, text, name)
    assert [row.question for row in read_pool(tmp_path / name, question_column=column).questions] == [WHY, HOW]


def test_a_named_column_comes_before_one_called_question_and_a_numbered_one_must_line_up(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f"question,rewritten\nOld?,{HOW}\n")
    assert [row.question for row in read_pool(path, question_column="rewritten").questions] == [HOW]
    path.write_text(f"{HOW},A\n{WHY},B\n")
    with pytest.raises(KvspliceError, match="line 2, has 4 cells"):
        read_pool(path, question_column="1")

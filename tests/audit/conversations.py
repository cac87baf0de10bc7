"""Short ways to write audit cases."""

from kvsplice.audit.logs.case_file import read_cases
from tests.cli import as_json, lines, on, write_lines


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def tool_chat(city, result, *later):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'},
    }
    return [
        *chat("How warm is it?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": f"It is {result} degrees there."},
        *chat("", "I have the figure.", *later)[1:],
    ]


def case(cached, visible, **fields):
    return {"id": "one", "cached": cached, "visible": visible, **fields}


def system(text):
    return {"role": "system", "content": text}


def tool(name):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": f"Gives the {name}.", "parameters": schema}}


def read(folder, entries, **options):
    return read_cases(write_lines(folder / "log.jsonl", entries), **options)


def audit(model, folder, cases, *options, code=0):
    """The summary, and the stored rows by case and policy."""
    file = write_lines(folder / "cases.jsonl", cases)
    summary = as_json("audit", file, "--max-tokens", 6, *on(model, folder / "run"), *options, code=code)
    return summary, {(row["case"], row["policy"]): row for row in lines(folder / "run" / "audit.jsonl")}

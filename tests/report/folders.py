"""Run folders for reports, cut down from stored ones so that they are quick to draw."""

import json
import shutil

from tests.cli import ROOT, lines, write_lines

REFERENCE = ROOT / "results" / "smollm2-1.7b"
HOSTILE = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'> $x^$ {{ 7 * 7 }}"
HOSTILE_MODEL = "<b id=bold>$x^$ 50%?#"
HOSTILE_CASE = "a/b?c=d#e <i>é</i>"


def copy_with(source, target, beds, **fields):
    shutil.copytree(source, target)
    manifest = json.loads((target / "manifest.json").read_text())
    manifest |= {"beds": {name: manifest["beds"][name] for name in beds}, **fields}
    (target / "manifest.json").write_text(json.dumps(manifest))
    return target


def rewrite(path, change):
    write_lines(path, [changed for row in lines(path) if (changed := change(row))])


def hostile_run(target):
    """Every text that a user or a model supplies is markup."""
    run = copy_with(ROOT / "tests" / "formats" / "1", target, ["vr"], model=HOSTILE_MODEL, sweeps={})
    for name, field, value in (
        ("items.jsonl", "edited_question", HOSTILE),
        ("measurements.jsonl", "text", HOSTILE),
        ("audit.jsonl", "text", HOSTILE),
        ("audit_cases.jsonl", "visible_tokens", [HOSTILE]),
    ):
        rewrite(run / name, lambda row, field=field, value=value: row | {field: value} if field in row else row)
    first = lines(run / "audit_cases.jsonl")[0]["case"]
    for path in run.glob("audit*.jsonl"):
        rewrite(path, lambda row: row | {"case": HOSTILE_CASE} if row["case"] == first else row)
    return run


def as_first_released(source, target, **fields):
    """Its audit alone, without the cached text and the alignment that the first release did not store."""
    run = copy_with(source, target, [], sweeps={}, **fields)
    (run / "measurements.jsonl").unlink()
    later = ("cached_tokens", "unchanged")
    rewrite(run / "audit_cases.jsonl", lambda row: {key: value for key, value in row.items() if key not in later})
    return run

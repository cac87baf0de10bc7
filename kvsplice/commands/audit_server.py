"""`audit --server`: does a live server's cache change its answers on your own transcripts?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvsplice.audit.live.prediction import SERVER_POLICIES, Predictor
from kvsplice.audit.live.replay import Replayer
from kvsplice.audit.live.summary import gated, read_server_audit
from kvsplice.audit.policies import LLAMA_CPP, PREFIX, RECOMPUTE, SWA_FULL, is_switched_off, read_policies
from kvsplice.audit.reading.case_file import CaseFile
from kvsplice.audit.results import Gate
from kvsplice.commands.case_options import audit_settings, list_bad_cases, open_cases
from kvsplice.commands.model_options import open_model
from kvsplice.commands.server_options import new_folder, open_server, resumable, say_where
from kvsplice.render.terminal.output import print_json, say
from kvsplice.render.terminal.server_audit import print_replay_cost, print_server_audit


def audit_server(
    path: Path, url: str, policies: Sequence[str] | None, fail_over: float | None, options: dict[str, Any]
) -> Gate | None:
    """`policies` is None unless the user named some. All that can be refused is refused before the first request."""
    folder, as_json, skip = options["out"] or new_folder("audit"), options["as_json"], options["skip_bad"]
    with resumable(folder), open_server(url, options) as server:
        file = open_cases(path, options)
        predictor = _vetted_predictor(file, policies, folder, options) if options["model"] else None
        list_bad_cases(file, skip=skip)
        replayer, listed = Replayer(server, file, folder, options["max_tokens"], skip), set(file.bad)
        cost = replayer.cost()
        print_replay_cost(cost, server.url, err=as_json)
        if options["dry_run"]:
            if as_json:
                print_json(cost)
            return None
        replayer.take_expected()
        say_where(folder, sending=bool(cost.cases), err=as_json)
        if cost.cases:
            replayer.run(partial(say, err=True))
            list_bad_cases(replace(file, bad=[bad for bad in file.bad if bad not in listed]), skip=skip)
        if predictor:
            predictor.run()
    audit = read_server_audit(folder, file)
    audit = audit if fail_over is None else gated(audit, fail_over)
    (print_json if as_json else print_server_audit)(audit)
    if audit.explanation and audit.explanation.checks.failed:
        raise SystemExit(2)
    return audit.gate


def _vetted_predictor(
    file: CaseFile, policies: Sequence[str] | None, folder: Path, options: dict[str, Any]
) -> Predictor:
    # A sound cache is always a candidate. `recompute` is the same state, under a count that no warm answer has.
    candidates = [policy for policy in read_policies([PREFIX, *(policies or SERVER_POLICIES)]) if policy != RECOMPUTE]
    handle = open_model(options)
    if not policies:
        off = (policy for policy in candidates if is_switched_off(policy, handle.checkpoint.architecture))
        candidates = [*candidates, *(policy.replace(LLAMA_CPP, SWA_FULL) for policy in off)]
    predictor = Predictor(handle, file, candidates, audit_settings(options), folder)
    predictor.vet()
    return predictor

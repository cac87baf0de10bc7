"""Times kvsplice beside the baseline and the floor, on the same measurements: `python -m benchmarks.speed`."""

from __future__ import annotations

import platform
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import psutil
import torch
from kvsplice.beds.catalogue import BEDS
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.items.source import Sampling
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.limits import GIB

from benchmarks.baseline import Baseline, Text
from kvsplice.render.tables import as_markdown, text_table
from kvsplice.runner.missing_rows import Work, measure
from kvsplice.runner.model_handle import ModelHandle, ModelOptions
from kvsplice.store.writer import open_writer

Value = TypeVar("Value")

# In nats. Rounding can tip a near tie, so two texts may part, but only where their tokens lay this close.
AGREEMENT = {"float32": 1e-3, "bfloat16": 1.0, "float16": 1.0}


def timed(work: Callable[[], Value]) -> tuple[Value, float]:
    started = time.perf_counter()
    value = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return value, time.perf_counter() - started


@contextmanager
def counting(module: Any) -> Iterator[Counter[str]]:
    """How many tokens enter the model, and at how many it computes logits."""
    counts: Counter[str] = Counter()
    with ExitStack() as hooks:
        for name, part in (("tokens", module.get_input_embeddings()), ("logits", module.get_output_embeddings())):
            hooks.enter_context(
                part.register_forward_hook(lambda _, __, out, name=name: counts.update({name: out.shape[:-1].numel()}))
            )
        yield counts


@torch.inference_mode()
def floor_seconds(module: Any, counts: Counter[str], chunk: int) -> float:
    """The linear layers alone, on that many tokens, in chunks as large as the engine's passes."""
    inner = [part for part in module.get_decoder().modules() if isinstance(part, torch.nn.Linear)]
    inputs = {part.in_features: torch.randn(chunk, part.in_features).to(module.device, module.dtype) for part in inner}

    def work() -> None:
        for parts, rows in ((inner, counts["tokens"]), ([module.get_output_embeddings()], counts["logits"])):
            for start in range(0, rows, chunk):
                for part in parts:
                    torch.nn.functional.linear(inputs[part.in_features][: rows - start], part.weight)

    return timed(work)[1]


class Bench:
    def __init__(self, handle: ModelHandle) -> None:
        backend = handle.engine.backend
        assert isinstance(backend, LocalBackend)
        self.handle, self.module = handle, backend.module

    def run_kvsplice(self, bed: str, count: int) -> Any:
        """Replies and storing are included."""
        handle, work = (
            self.handle,
            Work(QUESTIONS.draw(self.handle.chat, Sampling(built_in_pool()), count).items, BEDS[bed].design),
        )
        with tempfile.TemporaryDirectory() as folder, open_writer(Path(folder), handle.identity(handle.dtype)) as run:
            measure(run, handle.engine, handle.chat, [work], shown=False)
        return run

    def compare(self, bed: str, count: int) -> dict[str, Any]:
        with counting(self.module) as ours:
            run, seconds = timed(lambda: self.run_kvsplice(bed, count))
        baseline, items = Baseline(self.module, self.handle.chat), list(run.items.values())

        def script() -> tuple[list[float | None], dict[Key, float | None]]:
            """The gaps of replies and of measurements. Going on from kvsplice's replies keeps later work the same."""
            replies = zip(baseline.replies(items), items, strict=True)
            answers = (pair for item in items for pair in baseline.measure(item, BEDS[bed].design).items())
            return (
                [reply.margin_over(item.reply_ids) for reply, item in replies],
                {key: _gap(answer, run.rows[key]) for key, answer in answers},
            )

        with counting(self.module) as theirs:
            (replies, answers), baseline_seconds = timed(script)
        floor = floor_seconds(self.module, ours, self.handle.engine.limits.pass_tokens)
        texts = replies + [gap for key, gap in answers.items() if run.rows[key].text is not None]
        largest = max(gap or 0.0 for gap in (*replies, *answers.values()))
        if answers.keys() != run.rows.keys() or largest > AGREEMENT[self.handle.dtype]:
            raise click.ClickException(f"They disagree on {bed}, by up to {largest:.2g} nats.")
        return {
            "bed": bed,
            "items": count,
            "kvsplice (s)": round(seconds, 1),
            "baseline (s)": round(baseline_seconds, 1),
            "floor (s)": round(floor, 1),
            "speed-up": round(baseline_seconds / seconds, 2),
            "÷ floor": round(seconds / floor, 2),
            "tokens an item": f"{ours['tokens'] // count} against {theirs['tokens'] // count}",
            "agreement": f"{texts.count(None)}/{len(texts)} texts, {largest:.2g} nats",
        }

    def scaling(self, count: int) -> Iterator[str]:
        for items in (count, 10 * count):
            _, seconds = timed(lambda items=items: self.run_kvsplice("edit", items))  # type: ignore[misc]
            held = torch.cuda.max_memory_allocated() if self.module.device.type == "cuda" else _peak_resident()
            yield f"`edit` on {items} items: {seconds:.1f} s, peak memory {held / GIB:.2f} GiB."


def _gap(answer: Text | float, row: Measurement) -> float | None:
    if isinstance(answer, Text):
        return answer.margin_over(tuple(row.token_ids or ()))
    assert row.log_odds is not None
    return abs(answer - row.log_odds)


def _peak_resident() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--dtype", type=click.Choice(list(AGREEMENT)), help="Default: bf16 where the hardware has it.")
@click.option("--device")
@click.option("--items", default=24, show_default=True, help="Of each comparison; 0 leaves them out.")
@click.option("--scaling", default=9, show_default=True, help="Also time this many items and ten times more; or 0.")
def main(items: int, scaling: int, **options: Any) -> None:
    handle = ModelHandle(ModelOptions(**options))
    bench = Bench(handle)
    hardware = f"{handle.setup['device']} ({platform.machine()}, {torch.get_num_threads()} threads)"
    click.echo(f"{handle.checkpoint.name} in {handle.dtype} on {hardware}")
    # The checks also warm the model up.
    if not handle.checks().passed:
        raise click.ClickException("The splice checks fail.")
    for line in bench.scaling(scaling) if scaling else ():
        click.echo(line)
    if items:
        rows = [bench.compare(bed, items) for bed in ("edit", "vr")]
        click.echo(as_markdown(text_table(list(rows[0]), (list(row.values()) for row in rows))), nl=False)
        share = handle.checks().seconds / (rows[0]["kvsplice (s)"] * 120 / items)
        click.echo(f"Splice checks: {handle.checks().seconds:.1f} s, or {share:.1%} of `edit` scaled to 120 items.")


if __name__ == "__main__":
    main()

"""The Python API."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scipy.special import expit

from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.items.pool import built_in_pool, read_pool
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Generate, Score, choice
from kvsplice.interventions.states import State, with_stale_reply
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.render.export import measurements_frame
from kvsplice.runner.experiment import Experiment, Sampling
from kvsplice.runner.missing_rows import reply_query
from kvsplice.runner.model_handle import ModelHandle, ModelOptions
from kvsplice.store.run import Run

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Answer:
    """For the first option, averaged over the orders. A low `mass` means that the model would say something else."""

    log_odds: float
    probability: float
    mass: float


class Model:
    """A loaded model whose splice checks have passed. Get one from `load`."""

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<kvsplice.Model {self._handle.checkpoint.name}, {self._handle.dtype}>"

    def splice(self, question: str, visible: str, *, reply: str | None = None) -> StaleState:
        """A conversation that shows `visible`, while the reply keeps the K/V that it had after `question`.

        By default the reply is the model's own greedy one. If the two questions differ in token
        length, the reply's keys are rotated to their new positions.
        """
        chat = self._handle.chat
        chat.require_template()
        if reply is None:
            ids = self._handle.engine.run([reply_query(chat, question)])[0].ids
        else:
            ids = chat.encode_reply(reply)
        return StaleState(
            self._handle, with_stale_reply(chat.opening(visible), chat.opening(question), ids), chat.decode(ids)
        )


class StaleState:
    """A conversation with a spliced cache. Asking it something never changes it."""

    def __init__(self, handle: ModelHandle, state: State, reply: str) -> None:
        self._handle = handle
        self._state = state
        self.reply = reply

    def __repr__(self) -> str:
        return f"<kvsplice.StaleState, reply {self.reply!r}>"

    def recomputed(self) -> StaleState:
        """The same visible tokens, with a cache that agrees with them."""
        start = self._state.spans[0].start
        opening, reply = self._state.ids[:start], self._state.ids[start:]
        return StaleState(self._handle, with_stale_reply(opening, opening, reply), self.reply)

    def ask(self, text: str, *, max_tokens: int = 32) -> str:
        """The greedy answer to one more user turn."""
        chat = self._handle.chat
        query = Generate(self._state.then(chat.probe_turn(text)), max_tokens, chat.stops)
        return chat.decode(self._handle.engine.run([query])[0].ids)

    def choose(self, text: str, options: tuple[str, str] = ("yes", "no"), *, readout: str = "letters") -> Answer:
        """A forced choice: as A or B in both orders, or with `readout="words"` as Yes or No."""
        if isinstance(options, str) or len(options) != 2 or options[0] == options[1]:
            raise KvspliceError("A choice takes two different options.")
        if readout != "letters" and (readout != "words" or [o.casefold() for o in options] != ["yes", "no"]):
            raise KvspliceError('The readout is "letters", or "words" with the options yes and no.')
        chat, probe = self._handle.chat, Choice("", text, options, readout=readout)
        queries = [
            Score(self._state.then(chat.probe_turn(probe.prompt(text, order))), probe.continuations(chat, order))
            for order in probe.orders
        ]
        log_odds, masses = zip(*map(choice, self._handle.engine.run(queries)), strict=True)
        return Answer(sum(log_odds) / len(queries), float(expit(log_odds).mean()), sum(masses) / len(queries))


def load(
    model: str | Path | None = None,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    layout: str = "as-generated",
    remote: bool = False,
    host: str | None = None,
) -> Model:
    """Load a model by hub id or folder, or reach it on an NDIF server, and check the splice on it."""
    handle = ModelHandle(ModelOptions(str(model) if model else None, revision, dtype, device, layout, remote, host))
    for row in read_tolerances().judge(handle.checks().measured, handle.dtype):
        if not row["passed"]:
            raise KvspliceError(f"A splice check fails: {row['label']} is {row['observed']:.3g}, not {row['limit']}.")
    return Model(handle)


def run_bed(
    bed: str | Path,
    model: Model,
    *,
    items: int | None = None,
    readout: str | None = None,
    replies: str = "natural",
    seed: int = 0,
    item_set: int = 1,
    pool: str | Path | None = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run or resume a bed, given by name or as a TOML file. Returns what `bed --json` prints."""
    if not isinstance(model, Model):
        raise KvspliceError("run_bed takes a model from kvsplice.load(), not a name.")
    if readout not in (None, "letters", "words", "both"):
        raise KvspliceError(f"Unknown readout {readout!r}: use letters, words or both.")
    sampling = Sampling(read_pool(Path(pool)) if pool else built_in_pool(), items, seed, item_set, replies)
    experiment = Experiment(model._handle, sampling, Path(out) if out else None)
    experiment.add_bed(find_bed(bed), readout)
    return experiment.run(shown=progress)[0]


def load_run(run: str | Path) -> pd.DataFrame:
    """A run folder's measurements: one row per item, cell, probe and order."""
    return measurements_frame(Run.read(Path(run)))

"""One state's effect map, as a DataFrame and as a figure."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from rapidfuzz.distance import Prefix

from kvsplice.api.questions import scored
from kvsplice.conversation.conversation import Conversation
from kvsplice.interventions.effect_maps import AXES, EffectMap, Question, measure_map, relative_error
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Score
from kvsplice.interventions.states import State
from kvsplice.runner.handle import ModelHandle
from kvsplice.study.maps import MOST_ERROR

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_CHECKED_PARTS = 16


def map_request(
    stale: Conversation,
    fresh: State,
    text: str | None,
    answers: Sequence[str],
    by: Sequence[str],
    layers: tuple[int, ...] | None,
    positions: Sequence[int] | None,
) -> EffectMap:
    """By default its positions are all that are not fresh."""
    (score,) = scored(stale, text, answers).queries
    assert isinstance(score, Score)
    if len(set(score.continuations)) != 2 or len(answers) != 2:
        raise KvspliceError("A map is of the log-odds of one answer against another, so give two different answers.")
    # A probe may take the place of the last few tokens of a served request.
    cached = Prefix.similarity(stale.state.ids, score.state.ids)
    chosen = np.flatnonzero(stale.state.holders).tolist() if positions is None else sorted(set(positions))
    if not (chosen := [position for position in chosen if position < cached]):
        raise KvspliceError("Every token of this state is fresh, or none is named, so there is nothing to map.")
    question = Question(score.state.ids[cached:], score.continuations)
    return EffectMap(fresh.prefix(cached), stale.state.prefix(cached), chosen, [question], by, layers)


def map_frame(handle: ModelHandle, request: EffectMap, method: str) -> pd.DataFrame:
    """What `StaleState.effect_map` returns."""
    import pandas as pd

    model = handle.checkpoint.architecture
    request.vet(model, method, is_remote=handle.options.remote)
    effects = measure_map(handle.engine, request, method, _CHECKED_PARTS)
    frame = pd.DataFrame(request.parts(model), columns=list(AXES))[list(request.by)].assign(effect=effects.values)
    noise_floor, texts = handle.checks().measured["noise_floor"], handle.chat.pieces(request.fresh.ids)
    frame.attrs = {"method": method, "noise_floor": noise_floor, "tokens": {p: texts[p] for p in request.positions}}

    exact = effects.exact.values() or effects.values
    if max(map(abs, exact)) <= noise_floor:
        warnings.warn(
            f"No exact effect exceeds the {noise_floor:.2g} nats by which rounding alone moves an answer here. Map "
            "larger parts, or load the model in float32.",
            stacklevel=4,
        )
    if effects.exact:
        error = relative_error([(effects.values[index], value) for index, value in effects.exact.items()])
        frame.attrs |= {"exact": effects.exact, "relative_error": error}
        if error is not None and error > MOST_ERROR:
            warnings.warn(
                f"The gradient's estimates miss the exact effects of {len(effects.exact)} parts by {error:.0%} of "
                "their size. Use the exact method.",
                stacklevel=4,
            )
    return frame


def plot_effect_map(frame: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw an effect map: bars for one axis, and a heat map for two.

    Args:
        frame: a map from `StaleState.effect_map`, or some of its rows. At most two of its axes may vary.
        ax: the Matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    from kvsplice.report.map_plots import draw_map

    by = [name for name in getattr(frame, "columns", ()) if name in AXES]
    if not by or "effect" not in frame or frame.empty:
        raise KvspliceError(f"A map is a DataFrame with an effect column, and any of {', '.join(AXES)}.")
    varying = [name for name in by if frame[name].nunique() > 1] or by[:1]
    if len(varying) > 2 or frame.duplicated(by).any():
        raise KvspliceError(
            "A figure shows one effect for each part, along one or two axes. Select some rows, or take a mean first."
        )
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(9, 4.5), layout="constrained")[1]
    draw_map(ax, frame, varying, frame.attrs.get("tokens", {}))
    if frame.attrs.get("relative_error") is not None:
        ax.set_title(f"Estimated from a gradient, with a relative error of {frame.attrs['relative_error']:.0%}")
    return ax

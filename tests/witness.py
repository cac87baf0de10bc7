"""The oracle, rebuilding a stored run's rows from its items alone."""

import re

import pytest

from tests.cli import items, measurements
from tests.oracle import Oracle

NATS = 1e-3
ROLES = {
    "own_full": ("question", "question"),
    "off_recomputed": ("edited_question", "edited_question"),
    "off_cached": ("edited_question", "question"),
    "off_donor": ("edited_question", "donor_question"),
    "rev_mis": ("question", "edited_question"),
    "off_paraphrase": ("edited_question", "paraphrase"),
}
VARIED_ROLES = ROLES | {
    "second_full": ("donor_question", "donor_question"),
    "second_cached": ("edited_question", "donor_question"),
    "answered": ("edited_question", "edited_question"),
    "reworded_cached": ("paraphrase", "question"),
    "reworded_recomputed": ("paraphrase", "paraphrase"),
}


class Witness(Oracle):
    def __init__(self, model, folder, layout="as-generated"):
        super().__init__(model)
        self.layout, self.items, self.rows = layout, items(folder), measurements(folder)
        ends = self.model.generation_config.eos_token_id
        self.stops = {*(ends if isinstance(ends, list) else [ends]), self.tail("x")[0]}

    def openings(self, item, cell):
        return [self.opening(item[role] + item["instruction"], self.layout) for role in ROLES[cell]]

    def state(self, row, turn):
        item = self.items[row["item"]]
        if row["cell"] != "question_stale":
            return self.cell(*self.openings(item, row["cell"]), item["reply_ids"], turn)
        visible, source = self.openings(item, "off_cached")
        end = 1 + max(index for index, token in enumerate(visible) if token != source[index])
        record = self.prefill((*visible, *item["reply_ids"]))
        return self.extend(self.append(self.prefill(source[:end]), record, end, len(record.ids) - end), turn)

    def with_stale_question(self, item, turn):
        """Every token that overlaps the edited question's characters has the original's K/V, and no other."""
        text, (visible, source) = self.render(item["edited_question"]), self.openings(item, "off_cached")
        last_character = text.index(item["edited_question"]) + len(item["edited_question"]) - 1
        end = 1 + self.tokenizer(text, add_special_tokens=False).char_to_token(last_character)
        record = self.prefill((*visible, *item["reply_ids"]))
        return self.extend(self.append(self.prefill(source[:end]), record, end, len(record.ids) - end), turn)

    def varied_state(self, row, turn):
        """As `state`, for a row of `binding` or `repair`."""
        item, pattern = self.items[row["item"]], r"(restating_|later_)?(.*?)(?:_(first|last)_(\d+))?"
        variant, cell, end, count = re.fullmatch(pattern, row["cell"]).groups()
        reply = self.encode(item["restating_reply"]) if variant == "restating_" else item["reply_ids"]
        before = ()
        if variant == "later_":
            keys = ("donor_question", "reply") if cell == "answered" else ("unrelated", "unrelated_reply")
            before = [item[key] for key in keys]
        visible, source = (self.encode(self.render(*before, item[role])) for role in VARIED_ROLES[cell])
        stale = range(len(reply))[slice(int(count), None) if end == "first" else slice(-int(count) if end else None)]
        span = (len(visible) + stale.start, len(stale), (*source, *reply), len(source) + stale.start)
        return self.spliced((*visible, *reply, *turn), [span] if stale else [])

    def assert_choice(self, row, past):
        answers = ("Yes", "No") if row["probe"].endswith("_words") else ("BA" if row["order"] else "AB")
        first, second = (self.encode(answer)[0] for answer in answers)
        assert row["log_odds"] == pytest.approx(self.log_odds(past, first, second), abs=NATS), row
        assert row["mass"] == pytest.approx(self.log_probs(past)[[first, second]].exp().sum().item(), rel=NATS)

    def assert_row(self, row):
        if "log_odds" in row:
            self.assert_choice(row, self.state(row, self.tail(row["prompt"])))
        else:
            ids = self.greedy(
                self.state(row, self.tail(row["prompt"])), 48 if row["probe"] == "copy_reply" else 32, self.stops
            )
            assert (tuple(row["token_ids"]), row["text"]) == (ids, self.tokenizer.decode(ids))

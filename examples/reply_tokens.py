"""Which of the reply's tokens carry the stale cache's effect on fit? The plan is in reply_tokens.toml.

Usage: python -m examples.reply_tokens MODEL FOLDER
"""

import re
import sys
from collections.abc import Callable
from pathlib import Path

import kvsplice

Chooser = Callable[[list[str], kvsplice.BedItem], set[int]]
"""From the texts of the reply's tokens, the indices of those that are to be stale."""


def joints(tokens: list[str], item: kvsplice.BedItem) -> set[int]:
    return {index for index, text in enumerate(tokens) if re.fullmatch(r"\W*[.,;:!?]\W*| (is|was|are|were)", text)}


def neighbours(tokens: list[str], item: kvsplice.BedItem) -> set[int]:
    """For each joint, the nearest other token before it, or else after it."""
    chosen: set[int] = set()
    for joint in sorted(taken := joints(tokens, item)):
        nearest_first = [*reversed(range(joint)), *range(joint, len(tokens))]
        chosen.update([index for index in nearest_first if index not in taken | chosen][:1])
    return chosen


def question_words(tokens: list[str], item: kvsplice.BedItem) -> set[int]:
    """The tokens of each word that the old question has and the visible one lacks, the joints aside."""
    old, visible = (set(re.findall(r"\w+", text.lower())) for text in (item.question, item.edited_question))
    owners = [index for index, text in enumerate(tokens) for _ in text]
    words = (word for word in re.finditer(r"\w+", "".join(tokens)) if word[0].lower() in old - visible)
    return {index for word in words for index in owners[word.start() : word.end()]} - joints(tokens, item)


def first_sentence(tokens: list[str], item: kvsplice.BedItem) -> set[int]:
    """A full stop after an initial ends no sentence."""
    text, owners = "".join(tokens), [index for index, own in enumerate(tokens) for _ in own]
    end = re.search(r"(?<!\b[A-Z])[.!?](?=\W*(\s|$))", text)
    return set(range(owners[end.start()] + 1 if end else len(tokens)))


def all_but(choose: Chooser) -> Chooser:
    return lambda tokens, item: set(range(len(tokens))) - choose(tokens, item)


def only(choose: Chooser) -> Callable[[kvsplice.Model, kvsplice.BedItem], kvsplice.StaleState]:
    """The cell in which the chosen tokens are stale, and the reply's others are fresh."""

    def cell(model: kvsplice.Model, item: kvsplice.BedItem) -> kvsplice.StaleState:
        stale = model.splice(item.question, item.edited_question, reply=item.reply)
        reply = stale.tokens().query("kv == 'stale'")
        chosen = choose(list(reply.text), item)
        fresh = [position for index, position in enumerate(reply.index) if index not in chosen]
        return stale.mix(0, positions=fresh) if fresh else stale

    return cell


CELLS = {
    "fresh": only(lambda tokens, item: set()),
    "stale": only(lambda tokens, item: set(range(len(tokens)))),
    "joints": only(joints),
    "neighbours": only(neighbours),
    "all_but_joints": only(all_but(joints)),
    "question_words": only(question_words),
    "first_sentence": only(first_sentence),
    "later_sentences": only(all_but(first_sentence)),
}

if __name__ == "__main__":
    name, folder = sys.argv[1:]
    plan = Path(__file__).with_suffix(".toml")
    result = kvsplice.run_bed(plan, kvsplice.load(name), cells=CELLS, item_set=2, out=folder)
    print(result["verdict"])
    for contrast, estimate in result["readouts"]["letters"]["contrasts"].items():
        print(f"{contrast}: {estimate['value']:.2f} [{estimate['lo']:.2f}, {estimate['hi']:.2f}]")

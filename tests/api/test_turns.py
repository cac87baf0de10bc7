"""States of any conversation, against the plain-transformers oracle."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
from kvsplice.beds.items.pool_reader import read_turns
from kvsplice.interventions.models.chat import Surroundings
from kvsplice.interventions.states import with_stale_reply
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvsplice
from kvsplice import KvspliceError
from tests.audit.conversations import case, chat
from tests.cli import as_json, on, write_lines
from tests.engine.bench import item_tokens
from tests.oracle import Oracle, Past
from tests.tiny import CHATML

NATS, PROBE, ANSWERS = 1e-3, "Does the reply fit?", ["Yes", "No capital"]
WORDS = ["the", "reply", "question", "capital", "largest", "first", "word", "of", "you"]


@pytest.fixture(scope="module")
def model(tiny):
    return kvsplice.load(tiny("plain"), dtype="float32")


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("plain"))


@dataclass(frozen=True)
class ByHand:
    """The same calls on an oracle's cache, with ChatML spelt out, or with no template. `spans` are the turns' texts."""

    oracle: Oracle
    has_template: bool
    past: Past = Past()  # noqa: RUF009
    spans: tuple = ()

    def lead(self, turn):
        header = f"{'<|im_end|>' + chr(10) if turn else ''}<|im_start|>{('user', 'assistant')[turn % 2]}\n"
        return self.oracle.encode(header) if self.has_template else ()

    def then(self, texts):
        past, spans = self.past, self.spans
        for text in texts:
            lead, ids = self.lead(len(spans)), self.oracle.encode(text)
            spans += (range(len(past.ids) + len(lead), len(past.ids) + len(lead + ids)),)
            past = self.oracle.extend(past, lead + ids)
        return replace(self, past=past, spans=spans)

    def appended(self, past, source, span):
        """`past`, then `span` of `source`, with its keys turned by transformers' own rotary code."""
        if not span:
            return past
        turn = self.oracle.model.model.rotary_emb(torch.zeros(1), torch.tensor([[len(past.ids) - span.start]]))
        layers = tuple((apply_rotary_pos_emb(keys, keys, *turn)[1], values) for keys, values in source.layers)
        return self.oracle.append(past, replace(source, layers=layers), span.start, len(span))

    def edit(self, turn, text):
        old, ids, is_last = self.spans[turn], self.oracle.encode(text), turn + 1 == len(self.spans)
        past = self.appended(Past(), self.past, range(old.start))
        past = self.oracle.extend(past, ids + (() if is_last else self.lead(turn + 1)))
        past = (
            past if is_last else self.appended(past, self.past, range(self.spans[turn + 1].start, len(self.past.ids)))
        )
        shift = len(ids) - len(old)
        later = (range(span.start + shift, span.stop + shift) for span in self.spans[turn + 1 :])
        return replace(self, past=past, spans=(*self.spans[:turn], range(old.start, old.stop + shift), *later))

    def patch(self, turn, source):
        own = self.spans[turn]
        past = self.appended(self.appended(Past(), self.past, range(own.start)), source.past, source.spans[turn])
        past = self.appended(past, self.past, range(own.stop, len(self.past.ids)))
        return replace(self, past=replace(past, ids=self.past.ids))

    def refresh(self, turn, tokens):
        past = Past()
        for position in sorted({self.spans[turn][token] for token in tokens}):
            past = self.appended(past, self.past, range(len(past.ids), position))
            past = self.oracle.extend(past, self.past.ids[position : position + 1])
        return replace(self, past=self.appended(past, self.past, range(len(past.ids), len(self.past.ids))))

    def steer(self, vectors, *, turn):
        layers, span = [[x.clone() for x in pair] for pair in self.past.layers], self.spans[turn]
        for layer, vector in vectors.items():
            layers[layer][1][0, :, span.start : span.stop] += vector[:, None]
        return replace(self, past=replace(self.past, layers=layers))

    def mix(self, share, *, layers, turn, stale):
        span, past = self.spans[turn], self.past
        for source, part in ((self.oracle.prefill(past.ids), 1), (stale.past, share)):
            past = self.oracle.overwrite(past, span.start, source, span.start, len(span), layers=layers, share=part)
        return replace(self, past=past)

    def probed(self, text=PROBE):
        asked = self.then([text])
        return self.oracle.extend(asked.past, self.lead(len(asked.spans)))

    def log_probs(self):
        return {answer: self.oracle.score(self.probed(), self.oracle.encode(answer)) for answer in ANSWERS}


def text(rng, words=None):
    return " ".join(rng.choices(WORDS, k=words or rng.randint(1, 6)))


@pytest.mark.parametrize("kind", ["named", "borrowed", "base"])
def test_random_chains_of_calls_match_the_oracle(tiny, oracle, kind):
    folder = tiny("plain", template=False) if kind == "base" else tiny("plain")
    own = {"tokenizer": AutoTokenizer.from_pretrained(folder)} if kind == "borrowed" else {"dtype": "float32"}
    model = kvsplice.load(AutoModelForCausalLM.from_pretrained(folder) if kind == "borrowed" else folder, **own)
    rng, start, used, differing = random.Random(kind), ByHand(oracle, kind != "base"), Counter(), 0
    for _ in range(10):
        texts = [text(rng) for _ in range(rng.choice((2, 4)))]
        state, expected = model.conversation(texts), start.then(texts)
        stale = expected
        for call in rng.choices(["edit", "edit", "patch", "then", "refresh", "steer", "mix"], k=5):
            turn = rng.randrange(len(expected.spans))
            length, has_stale_end = len(expected.spans[turn]), (state.mix(1).tokens().kv != "fresh").any()
            if call == "edit":
                state, expected = state.edit(turn, new := text(rng)), expected.edit(turn, new)
            elif call == "patch":
                # The source is stale itself, and holds its turn at other positions.
                others = [text(rng, length if index == turn else None) for index in range(turn + 1)]
                edit = (0, text(rng, None if turn else length))
                state = state.patch(turn, model.conversation(others).edit(*edit))
                expected = expected.patch(turn, start.then(others).edit(*edit))
            elif call == "then":
                state, expected, stale = (
                    state.then(more := [text(rng), text(rng)]),
                    expected.then(more),
                    stale.then(more),
                )
            elif call == "refresh":
                tokens = rng.choices(range(-length, length), k=2)
                state, expected = state.refresh(turn, tokens), expected.refresh(turn, tokens)
            elif call == "steer":
                vectors = {1: torch.tensor([[rng.gauss(0, 1) for _ in range(8)] for _ in range(2)])}
                state, expected = state.steer(vectors, turn=turn), expected.steer(vectors, turn=turn)
            else:
                state = state.mix(0.3, layers=[1, 2], turn=turn)
                expected = expected.mix(0.3, layers=[1, 2], turn=turn, stale=stale)
            is_first_change = call == "steer" and not has_stale_end
            stale = expected if call in ("edit", "patch", "refresh") or is_first_change else stale
            used[call] += 1
        found, frame = state.log_probs(PROBE, ANSWERS), state.tokens()
        assert found == pytest.approx(expected.log_probs(), abs=NATS)
        assert [list(frame.index[(frame.turn == turn).fillna(False)]) for turn in range(len(expected.spans))] == [
            list(span) for span in expected.spans
        ]
        span = expected.spans[turn]
        torch.testing.assert_close(
            state.kv(2, turn=turn)[2][0], expected.past.layers[2][0][0, :, span.start : span.stop], atol=NATS, rtol=0
        )
        differing += found != pytest.approx(state.recomputed().log_probs(PROBE, ANSWERS), abs=10 * NATS)
    assert (len(used), differing >= 8) == (6, True)


@pytest.mark.parametrize("real", ["qwen3", "llama3_2", "gemma3", "gptoss"])
@pytest.mark.parametrize("layout", ["as-generated", "template"])
def test_an_edit_of_the_question_is_the_studys_cell_under_real_templates(tiny, real, layout):
    model = kvsplice.load(tiny("plain", real=real), dtype="float32", layout=layout)
    turns, chat = ["Who is A?", "The first."], model._handle.chat
    messages = [{"role": "system", "content": "Answer."}, *turns, "Who is B?", "The capital."]
    edited = model.conversation(messages).edit(3, "What is the largest word?")
    around = Surroundings("Answer.", read_turns(turns, "before"))
    openings = (
        item_tokens(chat, question, around=around).role_opening("original")
        for question in ("What is the largest word?", "Who is B?")
    )
    cell = with_stale_reply(*openings, chat.encode_reply("The capital.")).then(
        item_tokens(chat, around=around).probe_turn(PROBE)
    )
    spliced = model.splice(
        "Who is B?", "What is the largest word?", reply="The capital.", system="Answer.", before=turns
    )
    assert edited._conversation.probed(PROBE) == spliced._conversation.probed(PROBE) == cell
    frame = edited.tokens()
    assert ["".join(frame.text[frame.turn.isin([turn])]) for turn in range(5)] == [
        "Answer.",
        *turns,
        "What is the largest word?",
        "The capital.",
    ]


def test_a_last_user_turn_is_answered_and_attention_names_turns(model, oracle):
    state, expected = (
        model.conversation(["Who is A?", "The first.", PROBE]),
        ByHand(oracle, True).then(["Who is A?", "The first."]),
    )
    assert state.log_probs(None, ANSWERS) == pytest.approx(expected.log_probs(), abs=NATS)
    assert state.ask(max_tokens=3) == oracle.tokenizer.decode(oracle.greedy(expected.probed(), 3))
    shorter = model.conversation(["Who is A?", "The first."])
    named, usual = shorter.attention(PROBE, turn=[0, 1]), shorter.attention(PROBE)
    assert list(named) == ["turn 0", "turn 1", "probe"]
    assert (named.to_numpy() == usual.to_numpy()).all()


def test_a_seed_gives_one_sample_whatever_the_batch_and_samples_follow_the_model(model, oracle):
    state, other = (
        model.conversation(["Who is A?", "The first."]),
        model.splice("Who?", "What is the capital?", reply="A."),
    )
    alone = [state.ask(PROBE, max_tokens=6, temperature=1, seed=seed) for seed in (1, 2)]
    together = model.ask_all([other, state, state], PROBE, max_tokens=6, temperature=1, seed=[1, 2, 1])
    assert (together[2], together[1]) == (alone[0], alone[1])
    assert len({*alone, state.ask(PROBE, max_tokens=6), state.ask(PROBE, max_tokens=6, temperature=1)}) == 4
    drawn = Counter(model.ask_all([state] * 600, PROBE, max_tokens=1, temperature=0.5, seed=range(600)))
    probabilities = (ByHand(oracle, True).then(["Who is A?", "The first."]).probed().logits / 0.5).softmax(-1)
    by_text = Counter()
    for token, probability in enumerate(probabilities.tolist()):
        by_text[oracle.tokenizer.decode([token])] += probability
    for word, probability in by_text.most_common(3):
        assert stats.binomtest(drawn[word], 600, probability).pvalue > 1e-3


@pytest.mark.parametrize("in_system", [False, True])
def test_a_thinking_answer_keeps_its_trace_apart_and_reads_the_state_that_a_bed_does(tiny, tmp_path, in_system):
    switch = "{% if enable_thinking %}<|im_start|>system\n/think<|im_end|>\n{% endif %}" * in_system
    closed = "{% if add_generation_prompt and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
    folder = tiny("plain", real="qwen3", template=switch + CHATML + closed)
    model, oracle = kvsplice.load(folder, dtype="float32"), Oracle(folder)
    assert model._handle.chat.switches_in_opening == in_system
    answer = model.conversation(["Who is A?", "The first."]).edit(0, "Who is B?").ask(PROBE, think=5, max_tokens=4)
    openings = [
        oracle.render(question, "SENTINEL", "x", thinking=True).partition("SENTINEL")[0]
        if in_system
        else oracle.render(question)
        for question in ("Who is B?", "Who is A?")
    ]
    turn = oracle.tail(PROBE, thinking=True) + oracle.encode("<think>\n")
    past = oracle.cell(*map(oracle.encode, openings), oracle.encode("The first."), turn)
    trace, past = oracle.think(past, 5, (), oracle.encode("</think>\n\n"), oracle.encode("\n</think>\n\n"))
    assert (answer.trace, answer.trace_cut) == (oracle.tokenizer.decode(trace), True)
    assert (answer, answer.cut) == (oracle.tokenizer.decode(oracle.greedy(past, 4)), True)


@pytest.mark.parametrize("family", ["plain", "gemma3_text"])
def test_several_states_are_one_batch_for_the_users_own_pass(tiny, family):
    model, network = kvsplice.load(tiny(family), dtype="float32"), Oracle(tiny(family))
    states = [model.splice("Who is A?", visible, reply="The first.") for visible in ("Who?", "Who is the " * 20)]
    probes = ["Does the reply above answer the question?", "Yes?"]
    with torch.no_grad():
        found = network.model(**model.model_inputs_all(states, probes)).logits[:, -1].log_softmax(-1)
    expected = [scores["Yes"] for scores in model.log_probs_all(states, probes, ["Yes"])]
    assert found[:, network.encode("Yes")[0]].tolist() == pytest.approx(expected, abs=NATS)


def test_a_base_model_chooses_and_writes(tiny, oracle):
    state = kvsplice.load(tiny("plain", template=False), dtype="float32").conversation(["Who is A?", " The first."])
    start = ByHand(oracle, False).then(["Who is A?", " The first."])
    answer = state.choose(" Is it?", readout="words")
    tokens = (oracle.encode(word)[0] for word in (" Yes", " No"))
    assert answer.log_odds == pytest.approx(oracle.log_odds(start.probed(answer.prompts[0]), *tokens), abs=NATS)
    assert state.ask(" So", max_tokens=3) == oracle.tokenizer.decode(oracle.greedy(start.probed(" So"), 3))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model, state: model.conversation("Hello"), "Give a list"),
        (lambda model, state: model.conversation([]), "Give a list"),
        (lambda model, state: model.conversation([{"role": "narrator", "content": "x"}]), "A message is"),
        (lambda model, state: state.edit(2, "x"), "There is no turn 2"),
        (lambda model, state: state.edit(0, None), "text must be a text"),
        (lambda model, state: state.patch(0, model.conversation(["Who is the first?"])), "has 4 tokens here and 5"),
        (lambda model, state: state.patch(1, model.conversation(["Who?"])), "There is no turn 1"),
        (lambda model, state: state.patch(0, "Who?"), "Every state must come"),
        (lambda model, state: state.refresh(0, [9]), "has no token 9"),
        (lambda model, state: state.ask(), "no turn to answer"),
        (lambda model, state: state.then(["Why?"]).ask("And?"), "ends in a user's turn"),
        (lambda model, state: state.ask("x", think=True), "has no thinking mode"),
        (lambda model, state: state.ask("x", temperature=float("nan")), "temperature must be"),
        (lambda model, state: model.ask_all([state], "x", seed=[1, 2]), "1 states, but 2 seeds"),
        (lambda model, state: kvsplice.run_audit([{"cached": []}], model), "Entry 1: visible"),
    ],
)
def test_bad_input_names_its_cause(model, call, cause):
    with pytest.raises(KvspliceError, match=cause):
        call(model, model.conversation(["Who is A?", "The first."]))


def test_an_audit_of_cases_in_memory_is_the_commands(tiny, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [case(chat("Who is A?", "The first."), chat("Who is B?", "The first.", "Which?"), id="one")]
    found = kvsplice.run_audit(cases, model, policies="keep-all", max_tokens=4, fail_over=0, progress=False)
    assert list(tmp_path.iterdir()) == []
    flags = ("--policy", "keep-all", "--max-tokens", 4, *on(tiny("plain"), "run"))
    printed = as_json("audit", write_lines(tmp_path / "cases.jsonl", cases), *flags)
    assert (found["cases"], found["gate"]["passed"]) == (printed["cases"], False)
    assert [row["policy"] for row in found["answers"]] == ["recompute", "keep-all"]

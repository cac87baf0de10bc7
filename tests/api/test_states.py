"""Random chains of every call on a state, under real templates with tools, against the plain-transformers oracle."""

import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvsplice
from kvsplice import KvspliceError
from kvsplice.api.questions import forced_choice
from tests.audit.conversations import case, chat, tool, tool_chat
from tests.cli import as_json, lines, on, write_lines
from tests.engine.bench import slow
from tests.oracle import Oracle, Past

NATS, PROBE, ANSWERS = 1e-3, "Does the reply fit?", ["Yes", "No capital"]
WORDS = ["the", "reply", "question", "capital", "largest", "first", "word", "of", "you"]
TOOLS = [tool("weather")]
CALLS = ("edit", "replace", "serve", "then", "patch", "refresh", "steer", "mix")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def alike(ours, theirs):
    return next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs)))


@dataclass(frozen=True)
class ByHand:
    """The same calls on an oracle's cache. Its tokens come from `apply_chat_template`, and each text is unique."""

    oracle: Oracle
    messages: tuple
    past: Past = Past()  # noqa: RUF009

    def rendered(self, messages):
        """With a generation prompt, and with another turn first if the last is a reply."""
        asked = [*messages, user(PROBE)] if messages[-1]["role"] == "assistant" else list(messages)
        options = {"tools": TOOLS, "enable_thinking": False, "date_string": "26 Jul 2024"}
        return self.oracle.tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True, **options)

    def place(self, turn, messages=None):
        messages = messages or self.messages
        text, content = self.rendered(messages), messages[turn]["content"]
        start = text.index(content)
        offsets = self.oracle.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        tokens = [index for index, (a, b) in enumerate(offsets) if a < start + len(content) and b > start]
        return range(tokens[0], tokens[-1] + 1)

    def ids(self, messages):
        return self.oracle.encode(self.rendered(messages))[: self.place(-1, messages).stop]

    def kept(self, past, source, span):
        """`past`, then `span` of `source`, with its keys rotated by transformers' own code."""
        if not span:
            return past
        turn = self.oracle.model.model.rotary_emb(torch.zeros(1), torch.tensor([[len(past.ids) - span.start]]))
        layers = tuple((apply_rotary_pos_emb(keys, keys, *turn)[1], values) for keys, values in source.layers)
        return self.oracle.append(past, replace(source, layers=layers), span.start, len(span))

    def built(self, messages, ids, spans):
        """`ids`, in which each (start, range) of `spans` is taken from this cache, and the rest is computed."""
        past = Past()
        for start, span in spans:
            past = self.kept(self.oracle.extend(past, ids[len(past.ids) : start]), self.past, span)
        return ByHand(self.oracle, tuple(messages), self.oracle.extend(past, ids[len(past.ids) :]))

    def continued(self, messages, ids):
        return self.built(messages, ids, [(0, range(alike(self.past.ids, ids)))])

    def then(self, new):
        return self.continued(messages := [*self.messages, *new], self.ids(messages))

    def with_ends_kept(self, messages, head, tail):
        ids, old = self.ids(messages), len(self.past.ids)
        return self.built(messages, ids, [(0, range(head)), (len(ids) - tail, range(old - tail, old))])

    def edit(self, turn, text):
        messages = [{**m, "content": text} if index == turn else m for index, m in enumerate(self.messages)]
        tail = len(self.past.ids) - self.place(turn + 1).start if turn + 1 < len(messages) else 0
        return self.with_ends_kept(
            messages, min(self.place(turn).start, alike(self.past.ids, self.ids(messages))), tail
        )

    def replace(self, messages):
        old, new = self.past.ids, self.ids(messages)
        head = alike(old, new)
        return self.with_ends_kept(messages, head, alike(old[head:][::-1], new[head:][::-1]))

    def serve(self, request, least):
        """A prefix cache. With `least`, it also moves chunks of so many tokens into place, as llama.cpp does."""
        history = self.oracle.encode(self.rendered(self.messages))
        stop = history.index(self.oracle.tokenizer.eos_token_id, len(self.past.ids))
        ends_line = self.oracle.tokenizer.decode(history[stop + 1]) == "\n"
        cache = self.continued(self.messages, history[: stop + 1 + ends_line])
        held, ids = cache.past.ids, self.oracle.encode(self.rendered(request))[:-1]
        in_cache = in_request = alike(held, ids)
        spans = [(0, range(in_cache))]
        while least and in_cache < len(held):
            length = alike(held[in_cache:], ids[in_request:])
            if length >= least:
                spans.append((in_request, range(in_cache, in_cache + length)))
                in_request += length
            in_cache += length if length >= least else 1
        return cache.built(request, ids, spans)

    def with_past(self, past):
        return replace(self, past=past)

    def patch(self, turn, source, **part):
        ours, theirs = self.place(turn), source.place(turn)
        moved = self.kept(self.kept(Past(), self.past, range(ours.start)), source.past, theirs)
        return self.with_past(self.oracle.overwrite(self.past, ours.start, moved, ours.start, len(ours), **part))

    def refresh(self, positions):
        others = [position for position in range(len(self.past.ids)) if position not in positions]
        starts = [position for position in others if position - 1 not in others]
        ends = [position + 1 for position in others if position + 1 not in others]
        return self.built(self.messages, self.past.ids, [(a, range(a, b)) for a, b in zip(starts, ends, strict=True)])

    def steer(self, vector, positions):
        layers = [[tensor.clone() for tensor in pair] for pair in self.past.layers]
        layers[1][1][0, :, positions] += vector
        return self.with_past(replace(self.past, layers=layers))

    def mix(self, share, positions, stale):
        past, fresh = self.past, self.oracle.prefill(self.past.ids)
        for position in positions:
            for source, part in ((fresh, 1), (stale.past, share)):
                past = self.oracle.overwrite(past, position, source, position, 1, layers=[1, 2], share=part)
        return self.with_past(past)

    def probed(self):
        return self.continued(self.messages, self.oracle.encode(self.rendered(self.messages))).past


class Chain:
    """One state and its twin on the oracle, to which random calls are made."""

    def __init__(self, model, oracle, seed):
        self.model, self.oracle, self.draw, self.numbers = model, oracle, random.Random(seed), count(10)
        self.state, self.expected = self.begin(self.messages())
        self.stale_end = self.expected

    def text(self):
        return f"{' '.join(self.draw.choices(WORDS, k=self.draw.randint(1, 4)))} Z{next(self.numbers)} word"

    def exchange(self):
        return [user(self.text()), assistant(self.text())]

    def messages(self):
        function = {"name": "weather", "arguments": {"city": self.text()}}
        call = {**assistant(""), "tool_calls": [{"id": "abcdefghi", "type": "function", "function": function}]}
        result = {"role": "tool", "tool_call_id": "abcdefghi", "content": self.text()}
        return [*self.exchange(), *self.exchange(), user(self.text()), call, result, assistant(self.text())]

    def begin(self, messages):
        return self.model.conversation(messages, tools=TOOLS), ByHand(self.oracle, ()).then(messages)

    def turn(self):
        """One of plain text, before another such."""
        has_text = [bool(message["content"]) for message in self.expected.messages]
        return self.draw.choice([index for index in range(len(has_text)) if all(has_text[index : index + 2])])

    def positions(self):
        length = len(self.expected.past.ids)
        return self.draw.sample(range(length - 60, length), 5)

    def made_stale(self, state, expected):
        self.state, self.expected, self.stale_end = state, expected, expected

    def edit(self):
        turn, text = self.turn(), self.text()
        self.made_stale(self.state.edit(turn, text), self.expected.edit(turn, text))

    def replace(self):
        messages = list(self.expected.messages)
        turn, new = self.draw.randrange(len(messages)), f"{self.draw.choice(WORDS)} Z{next(self.numbers)}"
        calls = messages[turn].get("tool_calls")
        text = calls[0]["function"]["arguments"]["city"] if calls else messages[turn]["content"]
        old = text.split()[-2]
        if calls:
            function = {"name": "weather", "arguments": {"city": text.replace(old, new)}}
            messages[turn] = {**messages[turn], "tool_calls": [{**calls[0], "function": function}]}
        else:
            messages[turn] = {**messages[turn], "content": text.replace(old, new)}
        self.made_stale(self.state.replace(turn, old, new), self.expected.replace(messages))

    def serve(self):
        """A deletion, an insertion or a rollback. It is checked as a request, and then gets a reply."""
        held = list(self.expected.messages)
        asked = [index for index, message in enumerate(held) if message["role"] == "user"][1:]
        cut = self.draw.choice(asked or [len(held)])
        kept = self.draw.choice([held[:2] + held[cut:], held[:cut] + self.exchange() + held[cut:], held[:cut]])
        request, least = [*kept, user(self.text())], self.draw.choice([0, 6, 6])
        state = self.state.serve(request, f"llama.cpp:{least}" if least else "prefix")
        self.made_stale(state, self.expected.serve(request, least))
        self.check()
        self.add([assistant(self.text())])

    def then(self):
        self.add(self.exchange())

    def add(self, new):
        self.state, self.expected, self.stale_end = (
            self.state.then(new),
            self.expected.then(new),
            self.stale_end.then(new),
        )

    def patch(self):
        turn, messages = self.turn(), list(self.expected.messages)
        messages[0] = user(self.text()) if turn else messages[0]
        source, on_oracle = self.begin(messages)
        part = self.draw.choice([{}, {"layers": [1, 2]}, {"layers": [2], "heads": [1]}])
        self.made_stale(self.state.patch(turn, source, **part), self.expected.patch(turn, on_oracle, **part))

    def refresh(self):
        positions = self.positions()
        self.made_stale(self.state.refresh(positions=positions), self.expected.refresh(positions))

    def steer(self):
        positions = self.positions()
        vector = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(next(self.numbers)))
        has_stale_end = (self.state.mix(1).tokens().kv != "fresh").any()
        self.state, self.expected = (
            self.state.steer({1: vector}, positions=positions),
            self.expected.steer(vector, positions),
        )
        self.stale_end = self.stale_end if has_stale_end else self.expected

    def mix(self):
        positions = self.positions()
        self.state = self.state.mix(0.3, layers=[1, 2], positions=positions)
        self.expected = self.expected.mix(0.3, positions, self.stale_end)

    @property
    def probe(self):
        return PROBE if self.expected.messages[-1]["role"] == "assistant" else None

    def check(self):
        """Says whether the state differs from a recomputed one."""
        state, expected, tokens = self.state, self.expected, self.state.tokens()
        assert tuple(tokens.id) == expected.past.ids
        for turn, message in enumerate(expected.messages):
            if message["content"]:
                assert list(tokens.index[tokens.turn.isin([turn])]) == list(expected.place(turn))

        everything = slice(None)
        states = [state, state.mix(0), state.refresh(positions=everything), state.recomputed()]
        found, *made_fresh = (as_tensor(kv) for kv in self.model.kv_all(states, positions=everything))
        recomputed = as_tensor(dict(enumerate(self.oracle.prefill(expected.past.ids).layers)))[:, :, 0]
        assert_close(found, as_tensor(dict(enumerate(expected.past.layers)))[:, :, 0])
        for fresh in made_fresh:
            assert_close(fresh, recomputed)
        is_fresh = torch.tensor((tokens.kv == "fresh").tolist())
        assert_close(found[..., is_fresh, :], recomputed[..., is_fresh, :])

        scores, *fresh_scores = self.model.log_probs_all(states, self.probe, ANSWERS)
        probed = expected.probed()
        assert scores == pytest.approx({a: self.oracle.score(probed, self.oracle.encode(a)) for a in ANSWERS}, abs=NATS)
        assert fresh_scores[:2] == [pytest.approx(fresh_scores[2], abs=NATS)] * 2
        return scores != pytest.approx(fresh_scores[2], abs=10 * NATS)

    def check_answers(self):
        started = self.oracle.extend(self.expected.probed(), self.oracle.encode("The first"))
        distribution = self.state.next_token(self.probe, prefill="The first").sort_index().log_prob
        assert_close(torch.tensor(distribution.to_numpy()).float(), self.oracle.log_probs(started))
        written = self.oracle.greedy(started, 3, self.model._handle.chat.stops)
        assert self.state.ask(self.probe, prefill="The first", max_tokens=3) == self.oracle.tokenizer.decode(written)

        options, letters = ["red", "tan", "blue"], [self.oracle.encode(letter)[0] for letter in "ABC"]
        shares = torch.zeros(3)
        for shift in range(3):
            shown = options[shift:] + options[:shift]
            asked = "Which? A) {} B) {} C) {}. Answer with A, B or C.".format(*shown)
            ids = self.oracle.encode(self.expected.rendered([*self.expected.messages, user(asked)]))
            by_letter = self.expected.continued((), ids).past.logits[letters].softmax(-1)
            shares += by_letter[[shown.index(option) for option in options]] / 3
        chosen = self.state.choose("Which?", options).probabilities
        assert chosen == pytest.approx(dict(zip(options, shares.tolist(), strict=True)), abs=NATS)


def as_tensor(by_layer):
    return torch.stack([torch.stack(list(pair)) for pair in by_layer.values()])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2 * NATS, rtol=0)


def borrowed(folder):
    network = AutoModelForCausalLM.from_pretrained(folder)
    return kvsplice.load(network, tokenizer=AutoTokenizer.from_pretrained(folder), layout="template"), network


@pytest.mark.parametrize(
    ("real", "kind"),
    [("qwen2_5", "named"), ("qwen3", "borrowed"), slow("llama3_1", "named"), slow("qwen3", "named")],
)
def test_random_chains_of_every_call_match_the_oracle(tiny, real, kind):
    folder = tiny("plain", real=real, max_position_embeddings=4096)
    model = borrowed(folder)[0] if kind == "borrowed" else kvsplice.load(folder, dtype="float32", layout="template")
    oracle, used, differing = Oracle(folder), Counter(), 0
    for seed in range(4):
        chain = Chain(model, oracle, f"{real} {kind} {seed}")
        for call in chain.draw.sample(CALLS, 6):
            getattr(chain, call)()
            differing += chain.check()
            used[call] += 1
        chain.check_answers()
    assert (set(used), differing >= 10) == (set(CALLS), True)


@pytest.fixture(scope="module")
def model(tiny):
    return kvsplice.load(tiny("plain", real="qwen2_5", max_position_embeddings=4096), dtype="float32")


def holders(state, turn):
    return state.tokens().query(f"turn == {turn}").kv.tolist()


def test_only_a_replaced_word_is_computed(model):
    state = model.conversation(["the capital of the largest word of you", "Yes"]).replace(0, "largest", "first reply")
    assert holders(state, 0) == ["fresh"] * 6 + ["stale"] * 3
    assert holders(state, 1) == ["stale"]


@pytest.mark.parametrize("how", ["edit", "steer", "hook", "weights"])
def test_turns_on_top_of_stale_ones_are_not_fresh_and_mixing_gives_doses(tiny, how):
    model, network = borrowed(tiny("plain"))
    turns, mlp = ["Who is A?", "The first."], network.model.layers[0].mlp
    if how == "hook":
        with mlp.register_forward_hook(lambda module, inputs, output: 3 * output):
            state = model.conversation(turns)
        assert set(state.tokens().kv) == {"hooked"}
    else:
        state = model.conversation(turns)
    if how == "edit":
        state = state.edit(0, "What is the capital?")
    if how == "steer":
        state = state.steer({1: 3 * torch.ones(2, 8)})
    if how == "weights":
        mlp.down_proj.weight.data *= 3
        assert set(state.tokens().kv) == {"stale"}
    state = state.then(["Who is B?", "The word."]).refresh(1)
    assert set(holders(state, 3)) == {"inherited"}
    doses = [state.recomputed(), state.mix(0), state.mix(0.5), state.mix(1), state]
    fresh, none, half, whole, stale = (scores["Yes"] for scores in model.log_probs_all(doses, PROBE, ["Yes"]))
    assert (none, whole) == (pytest.approx(fresh, abs=1e-4), pytest.approx(stale, abs=1e-4))
    assert min(abs(half - fresh), abs(half - stale)) > 3e-4


@pytest.mark.parametrize("reply", ["\n\nYo", " Yo ", "", "Yo\n"])
@pytest.mark.parametrize("real", ["qwen2_5", "llama3_2"])
def test_a_given_reply_has_the_templates_tokens(tiny, real, reply):
    model = kvsplice.load(tiny("plain", real=real), dtype="float32")
    tokenizer = model._handle.checkpoint.tokenizer
    options = {"add_generation_prompt": True, "return_dict": False, "date_string": "26 Jul 2024"}
    expected = tokenizer.apply_chat_template(chat("Hi", reply, PROBE), **options)
    start = model.conversation(["Hi", "The first."])
    for state in (model.conversation(["Hi", reply]), model.splice("Yo", "Hi", reply=reply), start.edit(1, reply)):
        assert state.tokens(PROBE).id.tolist() == expected


@pytest.mark.slow
def test_that_holds_where_the_reply_merges_with_the_templates_line_break(tiny):
    model = kvsplice.load(tiny("qwen3"), dtype="float32", layout="template")
    tokenizer = model._handle.checkpoint.tokenizer
    options = {"add_generation_prompt": True, "return_dict": False, "enable_thinking": False}
    merged, apart = (tokenizer.apply_chat_template(chat("Hi", reply, PROBE), **options) for reply in ("\n\nYo", "Yo"))
    assert len(merged) == len(apart)
    assert model.conversation(["Hi", "\n\nYo"]).tokens(PROBE).id.tolist() == merged
    assert model.conversation(["Hi", "Yo"]).edit(1, "\n\nYo").tokens(PROBE).id.tolist() == merged
    assert model.conversation(["Hi", "\n\nYo"]).replace(1, "\n", "").tokens(PROBE).id.tolist() == apart


POLICIES = ["recompute", "prefix", "keep-all", "keep-downstream", "keep-replies", "note", "window:2", "llama.cpp:4"]


@pytest.mark.parametrize("real", ["qwen3", "llama3_1"])
def test_a_served_state_and_an_opened_case_answer_as_the_audit_did(tiny, tmp_path, real):
    folder = tiny("plain", real=real, max_position_embeddings=4096)
    cached, visible = tool_chat("Lima", 20), tool_chat("Lima", 35, "How warm was it?")
    file = write_lines(tmp_path / "cases.jsonl", [case(cached, visible, tools=TOOLS, choices=ANSWERS)])
    as_json("audit", file, "--policy", ",".join(POLICIES), "--max-tokens", 4, *on(folder, tmp_path / "run"))
    model, rows = kvsplice.load(folder, dtype="float32"), lines(tmp_path / "run" / "audit.jsonl")
    for row in rows:
        served = model.conversation(cached, tools=TOOLS).serve(visible, row["policy"])
        for state in (served, model.open_case(tmp_path / "run", "one", row["policy"])):
            assert state.log_probs(None, ANSWERS) == pytest.approx(row["choice_log_probs"], abs=1e-4)
            assert state.ask(max_tokens=4) == row["text"]
    assert len({round(row["choice_log_probs"]["Yes"], 3) for row in rows}) >= 5


def test_a_logs_case_opens_with_what_earlier_requests_left(tiny, tmp_path):
    folder, texts = tiny("plain"), [f"The word is {word} of you." for word in WORDS]
    requests = [{"id": f"r{first}", "messages": chat(*texts[first : first + 3])} for first in (0, 2, 4, 6)]
    file, run = write_lines(tmp_path / "log.jsonl", requests), tmp_path / "run"
    command = ["audit", file, "--policy", "keep-all,keep-downstream", "--max-tokens", 4, *on(folder, run)]
    as_json(*command)
    model, cases = kvsplice.load(folder, dtype="float32"), lines(run / "audit_cases.jsonl")

    write_lines(run / "audit_cases.jsonl", [{key: row[key] for key in row if key != "source"} for row in cases])
    with pytest.raises(KvspliceError, match="Rerun its audit"):
        model.open_case(run, cases[-1]["case"], "keep-all")
    as_json(*command)

    fresh = model.open_case(run, cases[-1]["case"], "recompute").next_token().sort_index()
    for row in lines(run / "audit.jsonl")[-2:]:
        found = model.open_case(run, row["case"], row["policy"]).next_token().sort_index()
        kl = (fresh.probability * (fresh.log_prob - found.log_prob)).sum()
        assert (row["case"], row["kl"] > 1e-4) == (cases[-1]["case"], True)
        assert kl == pytest.approx(row["kl"], abs=1e-5)


def test_other_formats_of_messages_give_the_same_tokens(model):
    use = {"type": "tool_use", "id": "abcdefghi", "name": "weather", "input": {"city": "Lima"}}
    result = {"type": "tool_result", "tool_use_id": "abcdefghi", "content": "It is 20 degrees there."}
    blocks = ["How warm is it?", {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    expected = model.conversation(tool_chat("Lima", 20), tools=TOOLS).tokens()
    assert model.conversation([*blocks, "I have the figure."], tools=TOOLS).tokens().equals(expected)
    in_steps = model.conversation(blocks[:2], tools=TOOLS).then(blocks[2:]).then(["I have the figure."])
    assert in_steps.tokens().equals(expected)
    assert "".join(expected.query("turn == 1").text).endswith('{"city": "Lima"}}\n</tool_call>')


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda state: state.replace(0, "Lima", "x"), "Turn 0 does not hold the text 'Lima'"),
        (lambda state: state.replace(0, "", "x"), "cannot be empty"),
        (lambda state: state.serve(["Who?", "You."], "prefix"), "ends in a user's turn or a tool's result"),
        (lambda state: state.serve(["Who?"], "keep-some"), "Unknown policy"),
        (lambda state: state.serve(["Who?"], "keep-recurrent"), "no recurrent layers"),
        (lambda state: state.serve(["Who?"], "prefix", new_from=2), "new_from must be"),
        (lambda state: state.refresh(0, positions=[1]), "either a turn or positions"),
        (lambda state: state.kv(positions=[999]), "has no position 999"),
        (lambda state: state.mix(0, positions=[True, False]), "This mask has 2 entries"),
        (lambda state: state.steer({1: torch.ones(2, 8)}, positions=[3, 3]), "only once"),
        (lambda state: state.steer({1: torch.ones(2, 3, 8)}, positions=[3, 9]), "must have the shape"),
        (lambda state: state.choose("Which?", ["a", "b", "a"]), "different options"),
        (lambda state: state.choose("Which?", ["a", "b", "c"], readout="words"), "The readout is"),
        (lambda state: state.then([{"role": "user", "content": [{"type": "image"}]}]), "only text"),
        (lambda state: state.then([{"role": "narrator"}]), "A message is"),
    ],
)
def test_bad_input_names_its_cause(model, call, cause):
    with pytest.raises(KvspliceError, match=cause):
        call(model.conversation(["Who is A?", "The first."]))


def test_tools_that_the_template_leaves_out_are_named(tiny):
    with pytest.warns(UserWarning, match="leaves out the tools"):
        kvsplice.load(tiny("plain"), dtype="float32").conversation(["Who?"], tools=TOOLS)


def test_a_column_of_turns_serves_as_a_mask(model):
    stale = model.splice("Who is A?", "Who is B?", reply="The first.")
    assert stale.refresh(positions=stale.tokens().turn == 1).tokens().equals(stale.refresh(1).tokens())


def test_a_sorted_column_selects_by_position_and_a_mask_of_numbers_is_refused(model):
    stale = model.splice("Who is A?", "Who is B?", reply="The first.")
    tokens = stale.tokens().sort_values("text")
    assert stale.refresh(positions=tokens.kv == "stale").tokens().equals(stale.refresh(1).tokens())
    with pytest.raises(KvspliceError, match="mask of 0 and 1"):
        stale.refresh(positions=(tokens.kv == "stale").astype(int))


def test_a_state_keeps_its_own_copy_of_the_tools(model):
    tools, request = [tool("weather")], ["Who is A?", "The first.", "Who is B?"]
    state = model.conversation(request[:2], tools=tools)
    tools[0]["function"]["description"] = "Another."
    assert set(state.serve(request, "keep-downstream").tokens().kv) == {"fresh"}


def test_a_liking_for_one_letter_leaves_the_log_odds_at_chance(model):
    asking = forced_choice(
        model.conversation(["Who is A?", "The first."])._conversation, "Which?", ["a", "b", "c"], "letters"
    )
    by_letter = [-0.1, -3.0, -6.0]
    answer = asking.read([[by_letter[(option - shift) % 3] for option in range(3)] for shift in range(3)])
    assert (answer.log_odds, answer.probability) == pytest.approx((math.log(1 / 2), 1 / 3))


def test_a_model_that_always_thinks_is_asked_as_the_audit_asks_it_and_is_not_scored(tiny, tmp_path):
    model = kvsplice.load(tiny("plain", real="qwen3_thinking_2507"), dtype="float32")
    cached, visible = chat("Who is A?", "The first."), chat("Who is B?", "The first.", "Why?")
    audit = kvsplice.run_audit(
        [case(cached, visible)], model, policies="keep-downstream", max_tokens=5, out=tmp_path, progress=False
    )
    for state in (
        model.conversation(cached).serve(visible, "keep-downstream"),
        model.open_case(tmp_path, "one", "keep-downstream"),
    ):
        assert state.ask(max_tokens=5) == audit["answers"][-1]["text"]
        with pytest.raises(KvspliceError, match="does not start with its answer"):
            state.log_probs(None, ANSWERS)


def test_keep_all_serves_a_rollback_to_a_tools_result(tiny):
    model, messages = (
        kvsplice.load(tiny("plain", real="gptoss", max_position_embeddings=4096), dtype="float32"),
        tool_chat("Lima", 20, "Why?", "No."),
    )
    cached = model.conversation(messages, tools=TOOLS)
    held = cached.tokens().id.tolist()
    assert cached.serve(messages[:3], "keep-all").tokens().id.tolist()[: len(held)] == held

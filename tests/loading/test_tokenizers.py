"""Mistral's tokenizer files, and how SentencePiece models spell their answers."""

import base64
import json
import shutil
import string

import pytest
import torch
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvsplice.api.model import Model
from tests.loading.models import altered, handle_of, update_json

INSTRUCT = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.fixture
def without_tokenizer(tiny, tmp_path):
    folder = shutil.copytree(tiny("plain"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    update_json(folder / "config.json", model_type="mistral", sliding_window=None)
    return folder


def save_tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"is", b" is"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    sizes = {"num_vocab_tokens": len(pieces), "default_vocab_size": len(pieces) + 20, "default_num_special_tokens": 20}
    config = {"pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+", "version": "v3", **sizes}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))


@pytest.mark.parametrize("beside_a_converted_one", [False, True])
def test_tekken_gives_mistrals_own_tokens(without_tokenizer, beside_a_converted_one):
    pytest.importorskip("mistral_common")
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    folder = without_tokenizer
    save_tekken(folder)
    if beside_a_converted_one:
        open_checkpoint(str(folder)).tokenizer.save_pretrained(folder)
    turns = [("user", "What is it?"), ("assistant", "It is 42."), ("user", "Sure?")]
    request = ChatCompletionRequest(messages=[{"role": role, "content": text} for role, text in turns])
    expected = MistralTokenizer.from_file(str(folder / "tekken.json")).encode_chat_completion(request).tokens
    handle = handle_of(folder)
    chat = handle.chat
    assert list(chat.opening("What is it?") + chat.encode_reply("It is 42.") + chat.probe_turn("Sure?")) == expected
    assert chat.encode_document("x")[0] == expected[0]
    assert handle.checks().passed


def test_the_warning_about_an_old_mistral_pattern_is_shown(without_tokenizer, transformers_log):
    # transformers suspects only vocabularies of this size.
    tokenizer = Tokenizer(models.BPE({"a": 0} | {f"w{index}": index for index in range(1, 100_002)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(without_tokenizer / "tokenizer.json"))
    update_json(without_tokenizer / "config.json", transformers_version="4.50.0")
    open_checkpoint(str(without_tokenizer))
    assert "incorrect regex pattern" in transformers_log.text


def sentencepiece_model(source, folder, says):
    """A model whose tokenizer marks a space only at the start of a text, and which always says one token."""
    words = [lead + word for word in ("A", "B", "Yes", "No") for lead in ("", "▁")]
    pieces = list(dict.fromkeys(["<unk>", "▁", *string.printable.strip(), *words]))
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<s>", "</s>", "[INST]", "[/INST]"])

    def insistent(stored):
        stored["model.embed_tokens.weight"][:, 0] = 1000
        stored["lm_head.weight"] = torch.zeros_like(stored["lm_head.weight"])
        stored["lm_head.weight"][pieces.index(says), 0] = 3
        return stored

    altered(source, folder, insistent)
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", eos_token="</s>")
    (folder / "chat_template.jinja").write_text(INSTRUCT)
    return folder


@pytest.mark.parametrize(("says", "recorded"), [("▁A", "spaced"), ("A", "template")])
def test_answers_are_read_in_the_models_own_spelling(tiny, tmp_path, says, recorded):
    handle = handle_of(sentencepiece_model(tiny("plain"), tmp_path / "model", says))
    chat, spell = handle.chat, handle.checkpoint.tokenizer.convert_ids_to_tokens
    assert spell(chat.answer_token("A")) == "A"
    assert handle.setup["answer_spelling"] == recorded
    assert spell([chat.answer_token("A"), *chat.encode_reply("Yes")]) == [says, says.replace("A", "Yes")]
    assert Model(handle).splice("Why?", "How?", reply="No").choose("Is it?").mass > 0.99


def test_a_byte_level_tokenizer_leaves_nothing_to_ask(tiny):
    assert Chat(open_checkpoint(str(tiny("plain")))).rival_spellings("A") is None


def test_sentencepiece_tokens_spell_their_text(tiny, tmp_path):
    chat = handle_of(sentencepiece_model(tiny("plain"), tmp_path / "model", "A")).chat
    ids = chat.encode("Yes A No B")
    assert (len(ids) > 3, "".join(chat.pieces(ids))) == (True, "Yes A No B")

"""A repository whose only tokenizer file is tekken.json."""

import base64
import json

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from lockstep.cluster.requests.prompts.conversation import read_conversation
from lockstep.cluster.requests.prompts.fitting import ChatTemplate
from lockstep.protos.errors import ModelError
from lockstep.protos.text.requests import ChatPrompt
from tests.workers.loading.tokenizer.test_loader import TEXTS, load

WORDS = [b"he", b"th", b" t", b"the", b" the", b"\xe6\x97", "日".encode(), b"future", b"cut"]
LISTED = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]


def save(folder, version="v3", listed=None, **changes):
    pieces = [bytes([byte]) for byte in range(256)] + WORDS
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+",
            "default_vocab_size": 30 + len(pieces) - 1,  # the last word is not used
            "default_num_special_tokens": 30,
            "version": version,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
    }
    if listed:
        tekken["special_tokens"] = [{"rank": i, "token_str": t} for i, t in enumerate(listed)]
    (folder / "tekken.json").write_text(json.dumps(tekken | changes))
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    return folder


@pytest.mark.parametrize("adds_bos", [True, False])
def test_the_ids_are_those_of_auto_tokenizer(adds_bos, tmp_path):
    config = {"bos_token": "<s>", "add_bos_token": adds_bos}
    (save(tmp_path, "v7", LISTED) / "tokenizer_config.json").write_text(json.dumps(config))
    ours = Tokenizer.from_str(load(tmp_path).tokenizer_json)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert ours.get_vocab() == oracle.get_vocab()
    for text in [*TEXTS, "future then these cut"]:
        assert ours.encode(text).ids == oracle.encode(text)
        assert ours.decode(ours.encode(text, add_special_tokens=False).ids, False) == text


def test_a_file_that_lists_no_special_tokens_has_mistrals(tmp_path):
    spec = load(save(tmp_path))
    ids = Tokenizer.from_str(spec.tokenizer_json).encode("[INST] the[/INST][TOOL_CALLS]").ids
    assert ids == [1, 3, 30 + 256 + WORDS.index(b" the"), 4, 9]
    assert spec.eos_token_id == 2


TOOLS = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "f", "description": "", '
    '"parameters": {}}}][/AVAILABLE_TOOLS]'
)
SYSTEM = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]"
LISTED_CALL = '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a1b2c3d4e"}]</s>'
RESULT = "[TOOL_RESULTS]a1b2c3d4e[TOOL_CONTENT]R[/TOOL_RESULTS]"
FORMATS = {
    "v3": f"<s>[INST]U[/INST]{LISTED_CALL}"
    '[TOOL_RESULTS]{"content": "R", "call_id": "a1b2c3d4e"}[/TOOL_RESULTS]'
    f"A</s>{TOOLS}[INST]S\n\nV\n\nW[/INST]",
    "v7": f"{SYSTEM}[INST]U[/INST]{LISTED_CALL}{RESULT}A</s>{TOOLS}[INST]V\n\nW[/INST]",
    "v11": f"{SYSTEM}[INST]U[/INST][TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{{}}</s>{RESULT}"
    f"A</s>{TOOLS}[INST]V\n\nW[/INST]",
    "v13": f"{SYSTEM}{TOOLS}[INST]U[/INST][TOOL_CALLS]f[ARGS]{{}}</s>"
    "[TOOL_RESULTS]R[/TOOL_RESULTS]A</s>[INST]V\n\nW[/INST]",
}


@pytest.mark.parametrize("version", FORMATS)
def test_chats_take_the_format_of_the_version(version, tmp_path):
    spec = load(save(tmp_path, version, LISTED))
    function = {"function": {"name": "f"}}
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U"},
        {"role": "assistant", "tool_calls": [{"id": "a1b2c3d4e", **function}]},
        {"role": "tool", "content": "R", "tool_call_id": "a1b2c3d4e"},
        {"role": "assistant", "content": "A"},
        *({"role": "user", "content": text} for text in "VW"),
    ]
    template = ChatTemplate(spec.chat_templates["default"], spec.special_tokens)
    rendered = template.render(read_conversation(ChatPrompt(messages, [function])), "", True, False)
    assert (rendered.text, rendered.notices) == (FORMATS[version], ())


def test_the_repositorys_own_template_comes_first(tmp_path):
    (save(tmp_path) / "chat_template.json").write_text('{"chat_template": "a"}')
    assert load(tmp_path).chat_templates == {"default": "a"}
    (tmp_path / "chat_template.jinja").write_text("b")
    assert load(tmp_path).chat_templates == {"default": "b"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vocab": [{}]}, "tekken.json lacks the key 'token_bytes'"),
        ({"vocab": [{"token_bytes": "YQ=="}] * 2}, "tekken.json lists a token twice"),
        ({"version": "v11"}, "tekken.json lists no special_tokens"),
        ({"config": {"default_num_special_tokens": 10**12}}, "default_num_special_tokens"),
    ],
)
def test_a_damaged_file_is_named(changes, words, tmp_path):
    with pytest.raises(ModelError, match=words):
        load(save(tmp_path, **changes))

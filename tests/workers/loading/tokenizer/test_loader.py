"""`AutoTokenizer` is the oracle, whether or not a checkpoint is read without it."""

import json
import shutil

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer

from lockstep.protos.errors import ModelError
from lockstep.workers.architectures.families import FAMILIES
from lockstep.workers.loading.source import open_source
from lockstep.workers.loading.tokenizer import loader as loading
from tests.support.models.checkpoints import chat_model, tiny_checkpoint

TEXTS = [
    "",
    "The future of AI is",
    " leading,  double and trailing ",
    "Steps:\n\n1. add  12345\r\n2. I'LL don't",
    "cafe\u0301 日本語 🦜\x00\x04",
    "<|im_start|>user\nhi <|im_end|> the<|endoftext|>the",
    "<s>the</s> the <bos>the<mask> the<eos> <new> the",
    "<s>[INST] Hi",
]
PIECE_SPECIALS = ["<unk>", "<s>", "</s>", "<pad>", "<bos>", "<eos>"]


def piece_tokenizer():
    """A tokenizer.json as SentencePiece models were first converted."""
    pieces = [*PIECE_SPECIALS, "<mask>", *(f"<0x{b:02X}>" for b in range(256))]
    pieces += [*"▁the", "th", "the", "▁the"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the")]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(PIECE_SPECIALS)
    tokenizer.add_tokens([AddedToken("<mask>", normalized=False)])
    return tokenizer


def byte_tokenizer():
    return Tokenizer.from_file(str(tiny_checkpoint() / "tokenizer.json"))


def save(folder, model_type, tokenizer, list_added=True, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    if list_added:
        added = json.loads(tokenizer.to_str())["added_tokens"]
        listed = {str(token.pop("id")): token for token in added}
        config["added_tokens_decoder"] = listed | config.get("added_tokens_decoder", {})
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def load(name, trust_remote_code=False):
    return loading.load_tokenizer(open_source(str(name), None, None), None, trust_remote_code)


def assert_matches_auto_tokenizer(name):
    spec, oracle = load(name), AutoTokenizer.from_pretrained(name)
    ours = Tokenizer.from_str(spec.tokenizer_json)
    assert ours.get_vocab() == oracle.get_vocab()
    for text in TEXTS:
        for special in (True, False):
            ids = oracle.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special).ids == ids
            assert ours.decode(ids, special) == oracle.backend_tokenizer.decode(ids, special)
    assert spec.special_tokens == oracle.special_tokens_map
    assert spec.eos_token_id == oracle.eos_token_id
    templates = oracle.chat_template or {}
    assert spec.chat_templates == (
        templates if isinstance(templates, dict) else {"default": templates}
    )
    return spec


@pytest.fixture
def directly(monkeypatch):
    monkeypatch.setattr(loading, "_ask_transformers", lambda *_: pytest.fail("took the slow path"))


@pytest.mark.parametrize("name", [chat_model(), "openai-community/gpt2"])
def test_real_tokenizers(name, directly):
    assert_matches_auto_tokenizer(name)


@pytest.mark.parametrize("list_added", [True, False])
@pytest.mark.parametrize(
    ("model_type", "make", "declared", "config"),
    [
        ("llama", byte_tokenizer, "PreTrainedTokenizerFast", {"eos_token": "<|im_end|>"}),
        ("llama", byte_tokenizer, "TokenizersBackend", {"add_bos_token": True}),
        ("llama", byte_tokenizer, "GPT2Tokenizer", {"add_prefix_space": True}),
        ("llama", piece_tokenizer, "LlamaTokenizer", {"add_bos_token": False}),
        ("llama", piece_tokenizer, "LlamaTokenizerFast", {"legacy": True}),
        ("llama", piece_tokenizer, "LlamaTokenizer", {"add_prefix_space": False}),
        ("mistral", piece_tokenizer, "LlamaTokenizer", {"eos_token": "</s>"}),
        ("mixtral", piece_tokenizer, "LlamaTokenizer", {"legacy": False}),
        ("phi3", piece_tokenizer, "LlamaTokenizer", {"eos_token": "<mask>"}),
        ("glm4", byte_tokenizer, "PreTrainedTokenizer", {"eos_token": "<|im_end|>"}),
        ("opt", byte_tokenizer, None, {"add_bos_token": True}),
        ("qwen2", byte_tokenizer, "Qwen2Tokenizer", {"unk_token": None}),
        ("qwen3", byte_tokenizer, "Qwen2Tokenizer", {"eos_token": "<|im_end|>"}),
        ("qwen3_next", byte_tokenizer, "Qwen2Tokenizer", {"eos_token": "<|im_end|>"}),
        ("nemotron_h", byte_tokenizer, "PreTrainedTokenizerFast", {"eos_token": "<|im_end|>"}),
        ("gemma4", piece_tokenizer, "GemmaTokenizer", {"extra_special_tokens": ["<s>"]}),
        ("gpt_oss", byte_tokenizer, "PreTrainedTokenizerFast", {"eos_token": "<|im_end|>"}),
        ("granite", byte_tokenizer, "GPT2Tokenizer", {"eos_token": "<|im_end|>"}),
        ("mistral3", byte_tokenizer, "LlamaTokenizerFast", {"eos_token": "<|im_end|>"}),
        ("olmo3", byte_tokenizer, "GPT2Tokenizer", {"eos_token": "<|im_end|>"}),
        ("gemma2", piece_tokenizer, "GemmaTokenizer", {}),
        ("gemma3", piece_tokenizer, "GemmaTokenizer", {"extra_special_tokens": {"a_token": "<s>"}}),
    ],
)
def test_usual_checkpoints_are_read_directly(
    model_type, make, declared, config, list_added, tmp_path, directly
):
    save(tmp_path, model_type, make(), list_added, tokenizer_class=declared, **config)
    assert_matches_auto_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "declared", "config"),
    [
        ("llama", "GPT2Tokenizer", {"pad_token": "<new>"}),
        ("llama", "GPT2Tokenizer", {"additional_special_tokens": ["<new>"]}),
        ("llama", "TokenizersBackend", {"added_tokens_decoder": {"301": {"content": "<new>"}}}),
        (
            "llama",
            "TokenizersBackend",
            {
                "added_tokens_decoder": {
                    "2": {"content": "<|im_end|>", "rstrip": True, "special": True}
                }
            },
        ),
        ("mistral", "LlamaTokenizer", {"pad_token": "<new>"}),
        ("llama", "GPTNeoXTokenizer", {}),
        ("qwen2", "PreTrainedTokenizerFast", {}),
    ],
)
def test_checkpoints_whose_files_disagree(model_type, declared, config, tmp_path):
    save(tmp_path, model_type, byte_tokenizer(), tokenizer_class=declared, **config)
    assert_matches_auto_tokenizer(tmp_path)


@pytest.mark.parametrize("declared", ["Qwen2Tokenizer", "Qwen3_5Tokenizer"])
@pytest.mark.parametrize("model_type", [name for name in FAMILIES if name.startswith("qwen3")])
def test_each_qwen_splits_words_by_its_own_pattern(model_type, declared, tmp_path, directly):
    """The two differ only at combining marks, which no merge of a tiny vocabulary would show."""
    save(tmp_path, model_type, byte_tokenizer(), tokenizer_class=declared)
    ours = json.loads(assert_matches_auto_tokenizer(tmp_path).tokenizer_json)
    theirs = json.loads(AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.to_str())
    assert ours["pre_tokenizer"] == theirs["pre_tokenizer"]


@pytest.mark.parametrize("gap", [0, 3])
def test_qwen3_5_has_tokens_that_only_its_config_lists(gap, tmp_path, request):
    if not gap:  # With one, the ids cannot be as listed, and `transformers` decides.
        request.getfixturevalue("directly")
    tokenizer = byte_tokenizer()
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    late = {
        str(tokenizer.get_vocab_size() + gap + i): flags | {"content": content, "special": True}
        for i, content in enumerate(["<new>", "<mask>"])
    }
    config = {"added_tokens_decoder": late, "extra_special_tokens": {"audio_token": "<new>"}}
    config |= {"eos_token": "<|im_end|>", "bos_token": None, "unk_token": None}
    save(tmp_path, "qwen3_5", tokenizer, tokenizer_class="Qwen2Tokenizer", **config)
    assert "<mask>" in assert_matches_auto_tokenizer(tmp_path).tokenizer_json


@pytest.mark.parametrize("model_type", [*FAMILIES, "olmoe"])
def test_every_family_under_every_declared_class(model_type, tmp_path):
    layouts = [
        (piece_tokenizer, "LlamaTokenizer", {}),
        (piece_tokenizer, "LlamaTokenizer", {"legacy": True, "list_added": False}),
        (piece_tokenizer, "GemmaTokenizer", {}),
        (piece_tokenizer, "PreTrainedTokenizerFast", {"eos_token": "</s>"}),
        (piece_tokenizer, None, {}),
        (byte_tokenizer, "GPT2Tokenizer", {"add_prefix_space": True}),
        (byte_tokenizer, "Qwen2Tokenizer", {}),
    ]
    for make, declared, config in layouts:
        save(tmp_path, model_type, make(), tokenizer_class=declared, **config)
        assert_matches_auto_tokenizer(tmp_path)


@pytest.mark.parametrize("config", [{}, {"pad_token": "<new>"}])
def test_a_processors_chat_template_serves_where_the_tokenizer_has_none(config, tmp_path):
    config = config | {"tokenizer_class": "TokenizersBackend"}
    save(tmp_path, "mistral3", byte_tokenizer(), chat_template=None, **config)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "theirs"}')
    assert load(tmp_path).chat_templates == {"default": "theirs"}
    save(tmp_path, "mistral3", byte_tokenizer(), chat_template="own", **config)
    assert load(tmp_path).chat_templates == {"default": "own"}


def test_a_config_that_names_another_tokenizer_file(tmp_path):
    save(tmp_path, "gpt2", byte_tokenizer(), False, fast_tokenizer_files=["tokenizer.4.0.0.json"])
    other = byte_tokenizer()
    other.add_tokens(["<new>"])
    other.save(str(tmp_path / "tokenizer.4.0.0.json"))
    assert "<new>" in assert_matches_auto_tokenizer(tmp_path).tokenizer_json


@pytest.mark.parametrize("config", [{}, {"pad_token": "<new>"}])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_bytes_declared_as_sentencepiece_keep_their_spaces(
    model_type, config, tmp_path, monkeypatch
):
    save(tmp_path, model_type, byte_tokenizer(), tokenizer_class="LlamaTokenizerFast", **config)
    # What it does with these depends on its version.
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", None)
    ours = Tokenizer.from_str(load(tmp_path).tokenizer_json)
    for text in TEXTS[:5]:
        assert ours.encode(text).ids == byte_tokenizer().encode(text).ids
        assert ours.decode(ours.encode(text).ids) == text


def test_vocabulary_and_merges_alone_as_opt_has(tmp_path):
    save(tmp_path, "opt", byte_tokenizer(), add_bos_token=True, bos_token="<|im_start|>")
    (tmp_path / "tokenizer.json").unlink()
    byte_tokenizer().model.save(str(tmp_path))
    spec = assert_matches_auto_tokenizer(tmp_path)
    assert Tokenizer.from_str(spec.tokenizer_json).encode("the").ids[0] == 1


def test_special_tokens_map_of_an_old_checkpoint(tmp_path, directly):
    save(tmp_path, "gpt2", byte_tokenizer(), list_added=False)
    special = {"eos_token": {"content": "<|im_end|>"}}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special))
    assert assert_matches_auto_tokenizer(tmp_path).eos_token_id == 2


def test_template_files_win_over_the_config(tmp_path, directly):
    listed = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    save(tmp_path, "gpt2", byte_tokenizer(), chat_template=listed)
    assert assert_matches_auto_tokenizer(tmp_path).chat_templates["tool_use"] == "b"
    (tmp_path / "chat_template.jinja").write_text("c")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("d")
    assert assert_matches_auto_tokenizer(tmp_path).chat_templates["tool_use"] == "d"


def test_saved_truncation_and_padding_are_dropped(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    assert_matches_auto_tokenizer(save(tmp_path, "gpt2", tokenizer))


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    auto_map = {"AutoTokenizer": [None, "own.Own"]}
    save(tmp_path, "llama", byte_tokenizer(), tokenizer_class="Own", auto_map=auto_map)
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        "from transformers import TokenizersBackend\n"
        f"open({str(ran)!r}, 'w').close()\n"
        "class Own(TokenizersBackend): pass\n"
    )
    with pytest.raises(ModelError, match="--trust-remote-code"):
        load(tmp_path)
    assert not ran.exists()
    load(tmp_path, trust_remote_code=True)
    assert ran.exists()


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    shutil.copy(tiny_checkpoint() / "config.json", tmp_path)
    with pytest.raises(ModelError, match=r"has no tokenizer\.json .*--tokenizer"):
        load(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\x00")
    with pytest.raises(ModelError, match=r"tokenizer\.model .*pip install sentencepiece"):
        load(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(ModelError, match=f"cannot load the tokenizer of {tmp_path}") as raised:
        load(tmp_path)
    assert "tokenizer.model" not in str(raised.value)

"""Small random embedders and classifiers, and their right answers by way of `transformers`."""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WIDTH = 48

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 202,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_DECODER = {"num_key_value_heads": 2, "head_dim": 16}
_OWN = {
    "distilbert": {"hidden_dim": 80},
    "modernbert": {"local_attention": 10, "cls_token_id": 0, "sep_token_id": 2},
    "xlm-roberta": {"type_vocab_size": 1},
    "gemma3_text": _DECODER
    | {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]},
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER,
}
_ROOT = tempfile.TemporaryDirectory(prefix="lockstep-test-poolers-")


@cache
def random_pooler(family, head="", **overrides):
    """A folder and its model. `head` follows `AutoModel`, as "ForSequenceClassification" does."""
    import transformers

    config = transformers.AutoConfig.for_model(family, **_COMMON | _OWN.get(family, {}) | overrides)
    model = getattr(transformers, f"AutoModel{head}").from_config(
        config, attn_implementation="eager"
    )
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = 0.2 * torch.randn(parameter.shape, generator=generator)
        parameter.data = parameter.data + noise if parameter.dim() == 1 else noise
    folder = Path(tempfile.mkdtemp(dir=_ROOT.name))
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    return folder, model.eval()


def _save_tokenizer(folder):
    """The tiny models' byte-level one, which here frames texts and pairs as BERT's does."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_file(str(tiny_checkpoint() / "tokenizer.json"))
    first, last = "<|endoftext|>", "<|im_end|>"
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{first} $A {last}", f"{first} $A {last} $B:1 {last}:1", [(first, 0), (last, 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def with_modules(folder, *modules, package="sentence_transformers.models", **files):
    """A copy with sentence-transformers' files. A module is (class, config, tensors or None)."""
    copy = Path(shutil.copytree(folder, tempfile.mkdtemp(dir=_ROOT.name), dirs_exist_ok=True))
    listed = [{"idx": 0, "path": "", "type": f"{package}.Transformer"}]
    for index, (kind, config, tensors) in enumerate(modules, 1):
        listed.append({"idx": index, "path": f"{index}_{kind}", "type": f"{package}.{kind}"})
        if config is not None:
            write_json(copy / listed[-1]["path"] / "config.json", config)
        if tensors is not None:
            save_file(tensors, copy / listed[-1]["path"] / "model.safetensors")
    for name, value in {"modules": listed, **files}.items():
        write_json(copy / f"{name}.json", value)
    return copy


@torch.inference_mode()
def outputs_of(model, token_ids, token_types=None):
    """A classifier's or a language model's logits, or else each token's last hidden state."""
    types = {} if token_types is None else {"token_type_ids": torch.tensor([token_types])}
    return model(torch.tensor([token_ids]), **types)[0][0]

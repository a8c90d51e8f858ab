"""Checkpoints for tests: small random ones saved by `transformers`, and the real chat model."""

import hashlib
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

VOCAB_SIZE = 301  # no usual rank count divides it
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_TOKEN_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_TRAINING_TEXT = (
    "The future of AI is in the hands of the people. Hello there, world! "
    "The user asks a question and the assistant answers it in one short sentence."
)
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
    "pad_token_id": 0,
}
_GROUPED = {"num_key_value_heads": 3, "head_dim": 32, "intermediate_size": 320}
_UNGROUPED = {"gpt2": {"n_inner": 320}, "opt": {"ffn_dim": 320}}


def chat_model():
    """A real Llama chat model with 9 heads, 3 KV heads and tied embeddings."""
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_checkpoint(family="llama", *, seed=0, dtype="float32", **overrides):
    """The folder of a random model. `family` is a `model_type`; `overrides` go to its config.

    The folder is shared between tests and processes: copy it before changing it.
    """
    recipe = [Path(__file__).read_text(), version("transformers"), seed, dtype, overrides]
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]
    root = Path(tempfile.gettempdir()) / f"lockstep-test-checkpoints-{os.getuid()}"
    folder = root / f"{family}-{digest}"
    if not folder.exists():
        root.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            draft = Path(scratch) / "checkpoint"
            _save_model(draft, family, seed, dtype, overrides)
            _save_tokenizer(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process made it first
                    raise
    return folder


def initialised(auto_class, config, seed=0, **options):
    """A new model. Some families draw their first weights from the generator that tests share."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return auto_class.from_config(config, **options)


def _save_model(folder, family, seed, dtype, overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = _COMMON | _UNGROUPED.get(family, _GROUPED) | overrides
    model = initialised(AutoModelForCausalLM, AutoConfig.for_model(family, **settings), seed)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        # Large enough that any wrong detail shows in the logits, biases and norms included.
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.data += 0.2 * noise
        else:
            parameter.data = noise * (0.2 if "lm_head" in name else 0.1)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer -= 0.5 * torch.rand(1, generator=generator)
        if name.endswith("e_score_correction_bias"):
            buffer += 0.2 * torch.randn(buffer.shape, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder)


def _save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TRAINING_TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

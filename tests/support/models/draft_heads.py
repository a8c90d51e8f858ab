"""Checkpoints of draft heads, and their publishers' definitions in plain PyTorch.

A head is a function of the hidden states and the next tokens of a whole sequence. It gives each
position's logits over the served model's vocabulary, and the hidden state for a further guess.
"""

import json
import shutil
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.models.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.models.decoding import load_oracle

EPS = 1e-5
TAPS = "eagle_aux_hidden_state_layer_ids"


def rms_norm(x, weight, eps=EPS):
    return weight * x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def random_tensors(shapes):
    generator = torch.Generator().manual_seed(7)
    draws = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: 0.1 * x if x.dim() > 1 else 1 + 0.2 * x for name, x in draws.items()}


@torch.inference_mode()
def reference_logits(head, tokens, guesses):
    """The head's logits after `tokens`, and after each of the `guesses` in turn."""
    hidden, next_ids, logits = head.hidden_states(tokens[:-1]), list(tokens[1:]), []
    for guess in (*guesses, 0):
        scores, output = head(hidden, torch.tensor(next_ids))
        logits.append(scores[-1])
        hidden, next_ids = torch.cat([hidden, output[-1:]]), [*next_ids, guess]
    return logits


@dataclass
class Eagle3:
    """As in `cnets.py` of SafeAILab/EAGLE, with the options that `speculators` adds."""

    served: object  # a folder
    layout: str = "original"  # or "speculators"
    hidden: int = 192
    layers: int = 1
    draft_vocab: int = 200
    own_embedding: bool = False
    options: dict = field(default_factory=dict)
    window: int | None = None

    HEADS, KV_HEADS, DIM, INNER, THETA = 4, 2, 32, 256, 5000.0

    def __post_init__(self):
        self._model = load_oracle(self.served)
        width, count = self._model.config.hidden_size, self._model.config.num_hidden_layers
        # SpecForge names the layers whose outputs it reads.
        indices = self.options.get("eagle_config", {}).get(TAPS, ())
        self._taps = self.options.get(TAPS) or [index + 1 for index in indices]
        self._taps = self._taps or (2, count // 2, count - 3)
        hidden, q, kv = self.hidden, self.HEADS * self.DIM, self.KV_HEADS * self.DIM
        shapes = {"fc": (hidden, 3 * width), "norm": (hidden,), "layers.0.hidden_norm": (hidden,)}
        shapes["lm_head"] = (self.draft_vocab, hidden)
        for index in range(self.layers):
            inputs = hidden if index else 2 * hidden
            own = {"self_attn.q_proj": (q, inputs), "self_attn.o_proj": (hidden, q)}
            own |= {f"self_attn.{name}_proj": (kv, inputs) for name in "kv"}
            own |= {f"mlp.{name}_proj": (self.INNER, hidden) for name in ("gate", "up")}
            own |= {"mlp.down_proj": (hidden, self.INNER)}
            own |= {f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
            shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
        if self.own_embedding:
            shapes["embed_tokens"] = (VOCAB_SIZE, hidden)
        if self.options.get("norm_before_fc"):
            shapes["input_norm"] = (3 * width,)
        if self.options.get("fc_norm"):
            shapes |= {f"fc_norm.{index}": (width,) for index in range(3)}
        self.weights = random_tensors(shapes)
        order = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
        self.token_ids = order[: self.draft_vocab].sort().values

    def save(self, folder):
        layer = {
            "model_type": "llama",
            "hidden_size": self.hidden,
            "intermediate_size": self.INNER,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.HEADS,
            "num_key_value_heads": self.KV_HEADS,
            "head_dim": self.DIM,
            "max_position_embeddings": 16,  # published heads state far less than their models
            "rms_norm_eps": EPS,
            "rope_theta": self.THETA,
            "vocab_size": VOCAB_SIZE,
        }
        if self.window:
            layer["sliding_window"] = self.window
            layer["layer_types"] = ["sliding_attention"] * self.layers
        config = {"draft_vocab_size": self.draft_vocab, **self.options}
        tensors = {f"{name}.weight": tensor for name, tensor in self.weights.items()}
        if self.draft_vocab < VOCAB_SIZE:
            tensors["d2t"] = self.token_ids - torch.arange(self.draft_vocab)
            tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), self.token_ids)
        folder.mkdir()
        if self.layout == "original":
            config = {"architectures": ["LlamaForCausalLM"], **layer, **config}
            tensors = {name.replace("layers.0.", "midlayer."): x for name, x in tensors.items()}
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            config |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
            config["transformer_layer_config"] = layer
            save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def hidden_states(self, tokens):
        model, w, streams = self._model.model, self.weights, []
        parts = [*model.layers, model.norm]
        hooks = [p.register_forward_pre_hook(lambda _, x: streams.append(x[0][0])) for p in parts]
        model(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        taps = [streams[index] for index in self._taps]
        if "fc_norm.0" in w:
            taps = [rms_norm(x, w[f"fc_norm.{index}"]) for index, x in enumerate(taps)]
        joined = torch.cat(taps, -1)
        return F.linear(rms_norm(joined, w["input_norm"]) if "input_norm" in w else joined, w["fc"])

    def __call__(self, hidden, next_ids):
        w = self.weights
        embedded = w.get("embed_tokens", self._model.model.embed_tokens.weight)[next_ids]
        normed = rms_norm(hidden, w["layers.0.hidden_norm"])
        x = normed if self.options.get("norm_before_residual") else hidden
        for index in range(self.layers):
            own = {name.removeprefix(f"layers.{index}."): tensor for name, tensor in w.items()}
            seen = rms_norm(x if index else embedded, own["input_layernorm"])
            x = x + self._attend(seen if index else torch.cat([seen, normed], -1), own)
            seen = rms_norm(x, own["post_attention_layernorm"])
            gate, up = (F.linear(seen, own[f"mlp.{name}_proj"]) for name in ("gate", "up"))
            x = x + F.linear(F.silu(gate) * up, own["mlp.down_proj"])
        final = rms_norm(x, w["norm"])
        logits = torch.full((len(x), VOCAB_SIZE), -torch.inf)
        logits[:, self.token_ids] = F.linear(final, w["lm_head"])
        return logits, final if self.options.get("norm_output") else x

    def _attend(self, x, w):
        q, k, v = (
            F.linear(x, w[f"self_attn.{name}_proj"]).view(len(x), -1, self.DIM).transpose(0, 1)
            for name in "qkv"
        )
        rates = self.THETA ** -(torch.arange(0, self.DIM, 2) / self.DIM)
        angles = torch.outer(torch.arange(len(x)), rates).repeat(1, 2)

        def rotated(heads):
            low, high = heads.chunk(2, -1)
            return heads * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

        k, v = (y.repeat_interleave(self.HEADS // self.KV_HEADS, 0) for y in (rotated(k), v))
        seen = torch.ones(len(x), len(x), dtype=torch.bool).tril().triu(1 - (self.window or len(x)))
        mixed = F.scaled_dot_product_attention(rotated(q), k, v, seen)
        return F.linear(mixed.transpose(0, 1).flatten(1), w["self_attn.o_proj"])


@dataclass
class Mtp:
    """As in the DeepSeek-V3 report. Its block is a short `transformers` model of the family."""

    family: str
    settings: dict  # of the served model
    block: dict  # what the short model changes in them
    at: str  # the block's layer `i` is stored under `at.format(i)`
    names: tuple  # the embedding's norm, the hidden state's, the joining matrix and the final norm
    norm_offset: float = 0.0
    config: dict = field(default_factory=dict)  # what config.json says of the head

    def save(self, folder):
        served = tiny_checkpoint(self.family, **self.settings)
        block = tiny_checkpoint(self.family, seed=1, **self.settings | self.block)
        self._model, self._block = load_oracle(served), load_oracle(block).base_model
        width = self._model.config.hidden_size
        shapes = dict(zip(self.names, [(width,), (width,), (width, 2 * width)], strict=False))
        self.weights = random_tensors(shapes)
        tensors = {f"{name}.weight": tensor for name, tensor in self.weights.items()}
        for name, tensor in load_file(block / "model.safetensors").items():
            _, part, *rest = name.split(".")
            if part == "layers":
                tensors[".".join([self.at.format(rest[0]), *rest[1:]])] = tensor
            elif part in ("norm", "norm_f"):
                tensors[f"{self.names[3]}.weight"] = tensor
        shutil.copytree(served, folder)
        save_file(load_file(served / "model.safetensors") | tensors, folder / "model.safetensors")
        config = json.loads((served / "config.json").read_text()) | self.config
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def hidden_states(self, tokens):
        return self._model.base_model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    def __call__(self, hidden, next_ids):
        config = self._model.config
        eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        *norms, joiner = self.weights.values()
        inputs = (self._model.get_input_embeddings()(next_ids), hidden)
        both = [rms_norm(x, self.norm_offset + w, eps) for x, w in zip(inputs, norms, strict=True)]
        joined = F.linear(torch.cat(both, -1), joiner)
        output = self._block(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]
        return self._model.lm_head(output), output

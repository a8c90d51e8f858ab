"""BERT and the encoders that differ from it in little but names. Each norms after a block."""

from dataclasses import replace

from lockstep.kernels.arithmetic import power
from lockstep.workers.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    LayerAttention,
    TensorNames,
    split_hidden,
)
from lockstep.workers.architectures.families.poolers import label_names, with_pooling
from lockstep.workers.architectures.pooling import Dense, Pooler
from lockstep.workers.architectures.rope import read_rope
from lockstep.workers.architectures.settings import Settings

NAMES = TensorNames(
    prefixes=("bert.", "roberta.", "mpnet.", "distilbert.", "nomic_bert.", "gte.", "new."),
    # These are two buffers, and the heads of pretraining.
    ignored=r"embeddings\.(position|token_type)_ids|(cls|pooler|vocab_\w+)\..*",
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    embedding_norm="embeddings.LayerNorm",
    final_norm=None,
    layers="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    mixer_norm="attention.output.LayerNorm",
    mlp_in=("intermediate.dense",),
    mlp_out="output.dense",
    mlp_norm="output.LayerNorm",
)
_BERT_HEAD = ("pooler.dense", "classifier")
_ROBERTA_HEAD = ("classifier.dense", "classifier.out_proj")


def bert(config: Settings) -> Architecture:
    return _with_head(_encoder(config), config, *_BERT_HEAD)


def roberta(config: Settings) -> Architecture:
    """XLM-RoBERTa and CamemBERT too."""
    model = _after_padding(_encoder(config), config, config.count("pad_token_id", 1, least=0))
    return _with_head(model, config, *_ROBERTA_HEAD)


def mpnet(config: Settings) -> Architecture:
    if config.count("relative_attention_num_buckets", 32) != 32:
        config.refuse("relative_attention_num_buckets", "must be 32")
    names = replace(
        NAMES,
        token_types=None,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        mixer_norm="attention.LayerNorm",
        distance_bias="encoder.relative_attention_bias",
    )
    model = _after_padding(_encoder(config, names), config, pad_id=1)
    return _with_head(model, config, *_ROBERTA_HEAD)


def distilbert(config: Settings) -> Architecture:
    names = replace(
        NAMES,
        token_types=None,
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        mixer_norm="sa_layer_norm",
        mlp_in=("ffn.lin1",),
        mlp_out="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    config = config.with_values(
        hidden_size=config.count("dim", 768),
        intermediate_size=config.count("hidden_dim", 3072),
        num_attention_heads=config.count("n_heads", 12),
        num_hidden_layers=config.count("n_layers", 6),
        hidden_act=config.values.get("activation"),
        layer_norm_eps=1e-12,
    )
    model = _encoder(config, names)
    opening = Dense("pre_classifier", model.hidden_size, activation="relu")
    head = Pooler(("first",), (opening, Dense("classifier", len(label_names(config)))))
    return with_pooling(model, config, head)


def nomic_bert(config: Settings) -> Architecture:
    """Its published configs have GPT-2's keys, and those that `transformers` saves have BERT's."""
    config.forbid("prenorm", "parallel_block", "use_rms_norm", "moe_every_n_layers", "causal")
    config.forbid("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved")
    config.forbid("rotary_emb_scale_base")
    config.choice("activation_function", {"swiglu": None}, "swiglu")
    if config.real("rotary_emb_fraction", 1) != 1:
        config.refuse("rotary_emb_fraction", "must be 1")
    # Past the trained length, a scaling factor would rotate each input by its own length.
    length_key = "max_trained_positions" if "rotary_scaling_factor" in config else "n_positions"
    config = config.with_defaults(
        hidden_size=config.count("n_embd", 768),
        intermediate_size=config.count("n_inner", 3072),
        num_attention_heads=config.count("n_head", 12),
        num_hidden_layers=config.count("n_layer", 12),
        layer_norm_eps=config.real("layer_norm_epsilon", 1e-12),
        max_position_embeddings=config.count(length_key, 2048),
        rope_theta=config.real("rotary_emb_base", 1000),
        hidden_act="silu",
        vocab_size=30_528,
    )
    names = replace(
        NAMES,
        embedding_norm="emb_ln",
        renamed=(("embeddings.LayerNorm.", "emb_ln."),),
        layers="encoder.layers",
        qkv=("attn.Wqkv",),
        attention_out="attn.out_proj",
        mixer_norm="norm1",
        mlp_in=("mlp.fc12", "mlp.fc11"),
        mlp_out="mlp.fc2",
        mlp_norm="norm2",
    )
    model = replace(_rotary(config, names), qkv_bias=False, attention_out_bias=False)
    return _with_head(model, config, *_BERT_HEAD)


def gte(config: Settings) -> Architecture:
    config = config.with_defaults(
        vocab_size=250_048, max_position_embeddings=8192, type_vocab_size=1, rope_theta=160_000
    )
    names = replace(
        NAMES,
        qkv=("attention.qkv_proj",),
        attention_out="attention.o_proj",
        mixer_norm="attn_ln",
        mlp_in=("mlp.up_gate_proj",),
        gate_is_last=True,
        mlp_out="mlp.down_proj",
        mlp_norm="mlp_ln",
    )
    return _with_head(replace(_rotary(config, names), mlp_out_bias=True), config, *_BERT_HEAD)


def _encoder(config: Settings, names: TensorNames = NAMES) -> Architecture:
    config = config.with_defaults(hidden_size=768, num_attention_heads=12, num_hidden_layers=12)
    config.forbid("is_decoder", "add_cross_attention")
    if names.positions:
        config.choice("position_embedding_type", {"absolute": None}, "absolute")
    head_dim = split_hidden(config, "hidden_size", "num_attention_heads")
    token_types = config.count("type_vocab_size", 2, least=0) if names.token_types else 0
    layer = LayerAttention(power(head_dim, -0.5), causal=False)
    return Architecture(
        names=names if token_types else replace(names, token_types=None),
        vocab_size=config.count("vocab_size", 30_522),
        max_positions=config.count("max_position_embeddings", 512),
        embedding_size=config.count("hidden_size"),
        hidden_size=config.count("hidden_size"),
        mlp_size=config.count("intermediate_size", 3072),
        heads=config.count("num_attention_heads"),
        kv_heads=config.count("num_attention_heads"),
        head_dim=head_dim,
        layers=(layer,) * config.layer_count("num_hidden_layers"),
        tied_head=False,
        token_types=token_types,
        norm="layer",
        norm_eps=config.real("layer_norm_eps", 1e-12),
        post_norm=True,
        activation=config.choice("hidden_act", ACTIVATIONS, "gelu"),
        gated_mlp=False,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def _rotary(config: Settings, names: TensorNames) -> Architecture:
    """An encoder that rotates in place of learned positions, and has a gated MLP with no bias."""
    model = _encoder(config, replace(names, positions=None))
    rope = read_rope(config, model.head_dim)
    layers = tuple(replace(layer, rope=rope) for layer in model.attention_layers)
    return replace(model, layers=layers, gated_mlp=True, mlp_bias=False)


def _after_padding(model: Architecture, config: Settings, pad_id: int) -> Architecture:
    """The first position is the row of the table that follows the padding token's id."""
    if model.max_positions <= pad_id + 1:
        config.refuse("max_position_embeddings", f"must be above {pad_id + 1}")
    unused = pad_id + 1
    return replace(model, position_offset=unused, max_positions=model.max_positions - unused)


def _with_head(model: Architecture, config: Settings, opening: str, closing: str) -> Architecture:
    stages = (
        Dense(opening, model.hidden_size, activation="tanh"),
        Dense(closing, len(label_names(config))),
    )
    return with_pooling(model, config, Pooler(("first",), stages))

"""The right that each route and each RPC needs. One that is not listed here is denied to all."""

import enum

from lockstep.protos.inference_codec import SERVICE
from lockstep.protos.inference_codec.training import REQUESTS, TRAINING_SERVICE


class Right(enum.Enum):
    """What a key may do, in the words of a refusal. `Keyring` says which keys have which."""

    PUBLIC = "call this"  # needs no key
    USE = "use the models"  # as one tenant, which sees only its own requests
    WATCH = "see the whole cluster's figures"  # every tenant's among them
    ADMIN = "change the cluster"


def _each(right: Right, prefix: str, *names: str) -> dict[str, Right]:
    return {prefix + name: right for name in names}


# By the method and the path, whose variables are written without their patterns.
ROUTES = {
    **_each(Right.PUBLIC, "", "GET /health", "GET /ping", "POST /ping"),
    **_each(
        Right.USE,
        "POST ",
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/chat/completions/batch",
        "/v1/responses",
        "/v1/responses/input_tokens",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/invocations",
        "/v1/embeddings",
        "/v1/embed",
        "/v2/embed",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/score",
        "/v1/score",
        "/classify",
        "/tokenize",
        "/detokenize",
    ),
    **_each(
        Right.USE,
        "",
        "GET /v1/responses/{id}",
        "DELETE /v1/responses/{id}",
        "GET /v1/models",
        "GET /v1/models/{name}",
        "GET /tokenizer_info",
        "GET /version",
    ),
    **_each(Right.WATCH, "GET ", "/load", "/metrics", "/status"),
    **_each(Right.ADMIN, "POST ", "/scale", "/shutdown", "/deploy", "/undeploy"),
    **_each(
        Right.ADMIN,
        "GET ",
        *("/server_info", "/get_world_size", "/is_paused", "/is_sleeping", "/weight_info"),
    ),
    **_each(
        Right.ADMIN,
        "POST ",
        *("/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache"),
        *("/init_weight_transfer_engine", "/start_weight_update", "/update_weights"),
        *("/finish_weight_update", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
        *("/shutdown_weight_transfer_engine", "/reset_encoder_cache", "/reset_mm_cache"),
    ),
}

RPCS = {
    **_each(Right.PUBLIC, "/grpc.health.v1.Health/", "Check", "List", "Watch"),
    **_each(Right.USE, "/grpc.reflection.v1alpha.ServerReflection/", "ServerReflectionInfo"),
    **_each(
        Right.USE,
        f"/{SERVICE}/",
        "Generate",
        "Chat",
        "Pool",
        "Abort",
        "Tokenize",
        "Detokenize",
        "GetTokenizerInfo",
        "GetModelInfo",
        "ListModels",
    ),
    **_each(Right.WATCH, "/lockstep.v1.Control/", "GetStatus"),
    **_each(Right.ADMIN, "/lockstep.v1.Control/", "Deploy", "Undeploy", "Scale", "Shutdown"),
    **_each(Right.ADMIN, f"/{TRAINING_SERVICE}/", *REQUESTS),
}

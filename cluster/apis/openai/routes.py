"""The fields that each route takes, and what becomes of a body's other fields.

A field that is null counts as absent. Any other is used, or is known to change nothing in a reply,
or is named in a notice, or is refused by name.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.unknown import Ignored, Known, known_in, only_known
from lockstep.cluster.apis.openai import schema
from lockstep.cluster.apis.openai.params import SAMPLING_FIELDS
from lockstep.protos.config import DoorConfig
from lockstep.protos.reading.checks import invalid

Reasons = Mapping[str, tuple[object, str]]

# These are labels for a provider's records, and hints about speed.
_NO_EFFECT = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "session_id",
    "stream_interval",
    "user",
)
# Each of these has the value that asks for nothing, and why any other has no effect. Clients send
# them unasked, so they are served with a notice.
_NOTED: Reasons = {
    "store": (False, "only /v1/responses stores replies"),
    "verbosity": ("medium", "ask for a length in the prompt, or set max_tokens"),
}
_TEXT_ONLY = "replies are text"
_NO_TRANSFERS = "no cache leaves the cluster"
_LEAVE_OUT = "leave it out"
# Each of these has the value that asks for nothing, and what to do instead of any other. A reply
# without their effect would not be the one that was asked for, so they are refused.
_REFUSED: Reasons = {
    "audio": (None, _TEXT_ONLY),
    "chat_template": (None, "start the server with --chat-template"),
    "detokenize": (True, "set return_token_ids"),
    "ec_transfer_params": ({}, _NO_TRANSFERS),
    "function_call": (None, "use tool_choice"),
    "functions": ([], "use tools"),
    "guided_decoding": (None, "use structured_outputs"),
    "kv_transfer_params": ({}, _NO_TRANSFERS),
    "logits_processors": ([], "use logit_bias, allowed_token_ids, bad_words or a schema"),
    "media_io_kwargs": ({}, "pictures are read in one way, and video and audio in none"),
    "mm_processor_kwargs": ({}, "start the server with --mm-processor-kwargs"),
    "modalities": (["text"], _TEXT_ONLY),
    "moderation": (None, "nothing is moderated"),
    "prompt_embeds": ([], "send text or token ids"),
    "repetition_detection": (None, "use a penalty, or max_tokens"),
    "return_token_offsets": (False, "a completion's logprobs have text_offset"),
    "return_token_strs": (False, "send the prompt to /tokenize"),
    "return_weight_versions": (False, _LEAVE_OUT),
    "routed_experts_prompt_start": (0, _LEAVE_OUT),
    "structural_tag": (None, "write it as a grammar"),
    "suffix": ("", "write the model's fill-in-the-middle tokens into the prompt"),
    "thinking_token_budget": (-1, "it bounds a reply, and this route makes none"),
    "vllm_xargs": ({}, "no plug-in reads them"),
    "watermarking": (False, "replies have no watermark"),
    "web_search_options": (None, "offer the model a tool that searches"),
}
_UNUSED: Known = dict.fromkeys((*_NO_EFFECT, *_NOTED, *_REFUSED))


class Route:
    """The fields that one route uses, and those that it knows. The keywords add to the tables."""

    def __init__(
        self,
        *parts: Known,
        no_effect: Sequence[str] = (),
        noted: Reasons | None = None,
        refused: Reasons | None = None,
    ) -> None:
        self.uses = {name: inner for part in parts for name, inner in part.items()}
        self.no_effect = {*_NO_EFFECT, *no_effect}.difference(self.uses)
        self.noted = self._unused({**_NOTED, **(noted or {})})
        self.refused = self._unused({**_REFUSED, **(refused or {})})
        self.knows = {**_UNUSED, **dict.fromkeys((*no_effect, *self.noted, *self.refused))}
        self.knows |= self.uses

    def _unused(self, reasons: Reasons) -> Reasons:
        return {name: reason for name, reason in reasons.items() if name not in self.uses}


COMPLETION = Route(known_in(schema.CompletionBody), SAMPLING_FIELDS)
CHAT = Route(known_in(schema.ChatBody), known_in(schema.ChatFields), SAMPLING_FIELDS)
TOKENIZE = Route(known_in(schema.TokenizeBody), known_in(schema.ChatFields))
DETOKENIZE = Route(known_in(schema.DetokenizeBody))


class Sorted(NamedTuple):
    """A body's fields, sorted by what becomes of them."""

    used: JsonObject
    notices: list[str]
    ignored: Ignored


def amend(config: DoorConfig, document: JsonObject) -> JsonObject:
    """The body of a completion or a chat, with the fields that the server's options set."""
    defaults = {
        "return_tokens_as_token_ids": config.return_tokens_as_token_ids,
        "return_metrics": config.enable_per_request_metrics,
    }
    for name, is_set in defaults.items():
        if is_set and document.get(name) is None:
            document = {**document, name: True}
    options = document.get("stream_options") or {}
    if config.enable_force_include_usage and document.get("stream") and isinstance(options, dict):
        forced = {"include_usage": True, "continuous_usage_stats": True}
        document = {**document, "stream_options": options | forced}
    return document


def sort_fields(document: JsonObject, route: Route) -> Sorted:
    """Sort a body that was sent to this route."""
    ignored: Ignored = {}
    used = {
        # To JSON, 64.0 is the integer 64.
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in only_known(document, route.knows, ignored).items()
        if value is not None and name not in route.no_effect
    }
    if used.keys() <= route.uses.keys():  # as in nearly every body
        return Sorted(used, [], ignored)
    for name, (nothing, advice) in route.refused.items():
        if used.pop(name, nothing) != nothing:
            raise invalid(name, f"is not supported: {advice}")
    notices = [
        f"{name} has no effect: {why}"
        for name, (nothing, why) in route.noted.items()
        if used.pop(name, nothing) != nothing
    ]
    return Sorted(used, notices, ignored)


def sort_generation_fields(document: JsonObject, route: Route) -> Sorted:
    """The same for `COMPLETION` or `CHAT`. A field of only the other of the two is refused."""
    fields = sort_fields(document, route)
    for name in fields.ignored:
        if name in CHAT.uses | COMPLETION.uses and document.get(name) not in ([], {}):
            path = "/v1/chat/completions" if name in CHAT.uses else "/v1/completions"
            raise invalid(name, f"is not a known field of this route, but of {path}")
    options = fields.used.get("stream_options")
    has_usage = isinstance(options, dict) and options.get("include_usage")
    if fields.used.get("return_metrics") and fields.used.get("stream") and not has_usage:
        fields.notices.append("a stream has metrics only with stream_options.include_usage")
    if options is not None and not fields.used.get("stream"):
        fields.ignored["stream_options"] = "needs stream=true"
    return fields

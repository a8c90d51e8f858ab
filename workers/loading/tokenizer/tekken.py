"""Mistral's tekken.json: a ranked list of byte strings, whose version also names a chat format."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from lockstep.protos.model import BYTE_OF_CHAR

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

_MAX_SPECIAL_TOKENS = 65_536
# Files up to version 7 may list no special tokens, and then have these.
_UNLISTED_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)

# Where this raises, the request layer merges the neighbours or shortens the ids, and tries again.
_CHAT_TEMPLATE = """\
{%- macro checked(id) %}
  {{- id if id | length == 9 else raise_exception('a call id must have 9 characters') }}
{%- endmacro %}
{%- set ns = namespace(first_user=none, last_user=none) %}
{%- for m in messages %}
  {%- if m.role in ('user', 'assistant') and not loop.first and m.role == loop.previtem.role %}
    {{- raise_exception('two messages in a row have the role ' + m.role) }}
  {%- elif m.role == 'user' %}
    {%- set ns.first_user = ns.first_user or loop.index %}
    {%- set ns.last_user = loop.index %}
  {%- endif %}
{%- endfor %}
{{- '<s>' }}
{%- for m in messages %}
  {%- if m.role == 'system' and version >= 7 %}
    {{- '[SYSTEM_PROMPT]' + m.content + '[/SYSTEM_PROMPT]' }}
  {%- elif m.role == 'user' %}
    {%- if tools and loop.index == (ns.first_user if version >= 13 else ns.last_user) %}
      {{- '[AVAILABLE_TOOLS][' }}
      {%- for f in tools | map(attribute='function') %}
        {%- set shown = {'name': f.name, 'description': f.description or '',
                         'parameters': f.parameters or {} } %}
        {{- {'type': 'function', 'function': shown} | tojson }}{{ ', ' if not loop.last }}
      {%- endfor %}
      {{- '][/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[INST]' }}
    {%- if version < 7 and loop.index == ns.last_user %}
      {%- for system in messages if system.role == 'system' and system.content %}
        {{- system.content + '\\n\\n' }}
      {%- endfor %}
    {%- endif %}
    {{- m.content + '[/INST]' }}
  {%- elif m.role == 'assistant' %}
    {{- m.content.rstrip(' ') }}
    {%- for call in m.tool_calls %}
      {%- set f = call.function %}
      {%- if version >= 11 %}
        {{- '[TOOL_CALLS]' + f.name }}{{ '[CALL_ID]' + checked(call.id) if version < 13 }}
        {{- '[ARGS]' + f.arguments | tojson }}
      {%- else %}
        {{- '[TOOL_CALLS][' if loop.first else ', ' }}
        {{- {'name': f.name, 'arguments': f.arguments, 'id': checked(call.id)} | tojson }}
        {{- ']' if loop.last }}
      {%- endif %}
    {%- endfor %}
    {{- '</s>' }}
  {%- elif m.role == 'tool' %}
    {{- '[TOOL_RESULTS]' }}
    {%- if version >= 7 %}
      {{- checked(m.tool_call_id) + '[TOOL_CONTENT]' if version < 13 }}{{ m.content }}
    {%- else %}
      {%- set is_json = m.content[:1] + m.content[-1:] in ('{}', '[]') or m.content.isdigit() %}
      {{- '{"content": ' + (m.content if is_json else m.content | tojson) }}
      {{- ', "call_id": ' + checked(m.tool_call_id) | tojson + '}' }}
    {%- endif %}
    {{- '[/TOOL_RESULTS]' }}
  {%- endif %}
{%- endfor %}"""


def tekken_tokenizer(tekken: Mapping[str, Any], adds_bos: bool) -> Tokenizer:
    """The special tokens take the first ids, and the byte strings follow in order of rank."""
    config = tekken["config"]
    special = _special_tokens(tekken)
    size = config.get("default_vocab_size")
    entries = tekken["vocab"] if size is None else tekken["vocab"][: size - len(special)]
    chars = {byte: char for char, byte in BYTE_OF_CHAR.items()}
    pieces = [
        base64.b64decode(e["token_bytes"]).decode("latin-1").translate(chars) for e in entries
    ]
    ids = {token: index for index, token in enumerate([*special, *pieces])}
    if len(ids) != len(special) + len(pieces):
        raise ValueError("its tekken.json lists a token twice")
    tokenizer = Tokenizer(models.BPE(ids, _merges(pieces), ignore_merges=True))
    to_words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([to_words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    if adds_bos and "<s>" in special:
        bos = [("<s>", ids["<s>"])]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return tokenizer


def tekken_chat_template(tekken: Mapping[str, Any]) -> str:
    """The chat format of this file's version, for a repository that has no template."""
    return f"{{% set version = {_version(tekken)} %}}{_CHAT_TEMPLATE}"


def _version(tekken: Mapping[str, Any]) -> int:
    return int(tekken["config"].get("version", "v3").removeprefix("v"))


def _special_tokens(tekken: Mapping[str, Any]) -> list[str]:
    listed = tekken.get("special_tokens")
    if listed is None and _version(tekken) > 7:
        raise ValueError("its tekken.json lists no special_tokens")
    by_rank = {entry["rank"]: entry["token_str"] for entry in listed or ()}
    count = tekken["config"].get("default_num_special_tokens", len(by_rank))
    if not max(by_rank, default=0) < count <= _MAX_SPECIAL_TOKENS:
        raise ValueError(f"its tekken.json cannot have default_num_special_tokens={count}")
    by_rank = by_rank or dict(enumerate(_UNLISTED_SPECIAL_TOKENS))
    return [by_rank.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]


def _merges(pieces: list[str]) -> list[tuple[str, str]]:
    """Any two tokens merge if they spell a third, and the third's rank decides which do first."""
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    merges: list[tuple[str, str]] = []
    for piece in pieces:
        halves = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
        pairs = [(left, right) for left, right in halves if left in ranks and right in ranks]
        merges += sorted(pairs, key=lambda pair: ranks[pair[0]])
    return merges

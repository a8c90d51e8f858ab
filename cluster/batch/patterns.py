"""The quick way for plain rows that bring nothing but a prompt.

Parsing a body and writing a reply's JSON are most of a job's own work. These rows share one parse,
and their reply is written only if it holds more than one text.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.gist import Gist
from lockstep.cluster.apis.core.runner import ApiCall, add_reply
from lockstep.cluster.apis.formats import CHAT, COMPLETIONS, ApiFormat
from lockstep.cluster.apis.openai.params import SAMPLING_FIELDS
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.outcomes import Outcome
from lockstep.cluster.requests.replies.collect import collected
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.media.parts import picture_parts
from lockstep.protos.text.notices import NoticeLog
from lockstep.protos.text.requests import ChatPrompt, Request, RequestService
from lockstep.protos.text.sampling import reseeded


def may_use_patterns(recipe: Recipe) -> bool:
    """Fields other than the sampling options, such as `echo`, are checked along with the prompt."""
    return not recipe.is_openai and recipe.defaults.keys() <= SAMPLING_FIELDS.keys() - {"seed"}


def bare_prompt(api: ApiFormat, own: JsonObject) -> str | list[JsonObject] | None:
    """A plain row's prompt, if that is one text or a chat of well-formed turns with no picture."""
    if api is COMPLETIONS and isinstance(text := own.get("prompt"), str):
        return text
    if api is CHAT and isinstance(turns := own["messages"], list):
        return turns if set(map(type, turns)) == {dict} and not any(picture_parts(turns)) else None
    return None


class Pattern:
    """One row's call, from which another row's differs only in its id, its prompt and its seed."""

    def __init__(self, api: ApiFormat, call: ApiCall) -> None:
        self._api = api
        self._call = call
        self._has_notices = bool(call.all_notices(()))
        request = call.request
        self._params = request.params
        self._request = _copier(request, "request_id", "prompt", "params")
        is_chat = isinstance(request.prompt, ChatPrompt)
        self._chat = _copier(request.prompt, "messages") if is_chat else None

    def request(self, request_id: str, prompt: str | list[JsonObject], seed: int) -> Request:
        """Another row's request, given its `bare_prompt`."""
        given = self._chat(prompt) if self._chat else prompt
        made: Request = self._request(request_id, given, reseeded(self._params, seed))
        return made

    async def answer(self, service: RequestService, request: Request, log: NoticeLog) -> Outcome:
        """Run a request of this pattern. However this ends, it is not left running.

        This starts it without `running`, whose set-up for several prompts and for a writer is a
        large part of all that a plain row costs.
        """
        try:
            stream = await service.start(request)
        except InvalidRequestError as error:
            raise self._call.blamed(error) from None
        try:
            if stream.notices or self._has_notices:
                log.add(self._call.all_notices(stream.notices))
            reply = await collected(stream)
        finally:
            stream.close()
        choices, usage = reply.choices, reply.usage
        assert usage is not None
        if len(choices) == 1 and not ((only := choices[0]).reasoning or only.tool_calls):
            tokens = usage.prompt_tokens, usage.completion_tokens
            gist = Gist((only.text,), (only.finish_reason or "",), *tokens, False)
            return Outcome(gist, fingerprint=reply.fingerprint)
        writer = self._call.writer(service, request.request_id, request.model or "")
        await add_reply(writer, 0, reply)
        return Outcome.of_document(writer.document(usage, reply.fingerprint), self._api.gist)


def _copier(example: Any, *left_open: str) -> Callable[..., Any]:
    """A dataclass's constructor, with the example's values for all but the fields left open.

    It passes no default, and so is several times quicker than `dataclasses.replace`.
    """
    fields = (field for field in dataclasses.fields(example) if field.name not in left_open)
    given = {f.name: value for f in fields if (value := getattr(example, f.name)) != f.default}
    constructor: Callable[..., Any] = type(example)
    return partial(constructor, **given)

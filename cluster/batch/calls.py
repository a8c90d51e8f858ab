"""A row's body as a checked call, with the seed, the id and the priority that the job gives it."""

import dataclasses
import hashlib
import itertools
import secrets

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.runner import ApiCall
from lockstep.cluster.apis.formats import ApiFormat
from lockstep.cluster.apis.pooling.call import PoolingCall
from lockstep.cluster.apis.pooling.formats import PoolingFormat
from lockstep.cluster.batch.bodies import Recipe, parse_body
from lockstep.cluster.batch.patterns import Pattern, bare_prompt, may_use_patterns
from lockstep.cluster.batch.readers.rows import Row, custom_id
from lockstep.protos.text.pooling import PoolingRequest
from lockstep.protos.text.requests import ModelInfo, Request


class Calls:
    """Makes a new call for each attempt at a row. `own` is what `Recipe.own_fields` gave for it."""

    def __init__(self, model: ModelInfo, recipe: Recipe, seed: int, priority: int) -> None:
        self._model = model
        self._recipe = recipe
        self._seed = seed
        self._priority = priority
        # The ids begin at random because jobs may share a cluster.
        self._ids = map((secrets.token_hex(10) + "{:012x}").format, itertools.count())
        self._may_use_patterns = may_use_patterns(recipe)
        self._patterns: dict[tuple[type, int | None], Pattern] = {}

    def by_pattern(
        self, api: ApiFormat, row: Row, own: JsonObject
    ) -> tuple[Pattern, Request] | None:
        """The row's pattern and its request, or None if the row needs a parse of its own."""
        if not self._may_use_patterns or (prompt := bare_prompt(api, own)) is None:
            return None
        if (pattern := self._patterns.get(key := (type(prompt), row.max_tokens))) is None:
            pattern = self._patterns[key] = Pattern(api, self.to_generate(api, row, own))
        return pattern, pattern.request(next(self._ids), prompt, row_seed(self._seed, row))

    def to_pool(self, api: PoolingFormat, own: JsonObject) -> PoolingCall:
        """The vector of a plain row is asked for in base64."""
        body = self._recipe.pooling_body(own)
        call = api.parse({**body, "encoding_format": "base64"} if self._recipe.embed else body)
        call.request = dataclasses.replace(call.request, **self._of_the_job(call.request))
        return call

    def to_generate(self, api: ApiFormat, row: Row, own: JsonObject) -> ApiCall:
        """The row's body is parsed as the HTTP door would parse it."""
        body = self._recipe.with_defaults(own, row.max_tokens)
        call = parse_body(api, body, self._model.default_sampling)
        request = call.request
        if request.params.seed is None:
            request.params.seed = row_seed(self._seed, row)
        # The job's limit is for rows of any length, so it gives way to the context.
        has_own_limit = (own.get("max_tokens"), own.get("max_completion_tokens")) != (None, None)
        clamps = request.clamp_max_tokens or not has_own_limit
        call.request = dataclasses.replace(
            request, clamp_max_tokens=clamps, **self._of_the_job(request)
        )
        return call

    def _of_the_job(self, request: Request | PoolingRequest) -> JsonObject:
        return {
            "request_id": next(self._ids),
            # Naming the model keeps another one, started at the same address, from answering.
            "model": request.model or self._model.names[0],
            "priority": request.priority + self._priority,
        }


def row_seed(job_seed: int, row: Row) -> int:
    """The seed of a row that brings none. Stored jobs depend on it, so it must never change."""
    name = custom_id(row.values)
    key = f"{job_seed}:row:{row.number}" if name is None else f"{job_seed}:id:{name}"
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little") >> 1

"""What came of a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from lockstep.cluster.apis.core.fields import JsonObject
from lockstep.cluster.apis.core.gist import Gist


@dataclass(slots=True)
class Outcome:
    """The gist of a reply, or an error. A reply that fails its schema has both."""

    gist: Gist | None = None
    reply: JsonObject | None = None  # as over HTTP; a plain row has it only if the gist `has_more`
    code: str | None = None
    message: str | None = None
    fingerprint: str = ""  # the reply's, or the model's that refused; "" if a server tells none
    fields: JsonObject | None = None  # of the reply, under a schema
    vector: bytes | None = None  # of a plain row that is embedded, as little-endian float32

    @classmethod
    def of_document(cls, pieces: list[bytes], gist: Callable[[JsonObject], Gist]) -> "Outcome":
        """From a whole reply's JSON, and its API's way to read that."""
        reply = msgspec.json.decode(b"".join(pieces))
        return cls(gist(reply), reply, fingerprint=reply.get("system_fingerprint") or "")

    @property
    def texts(self) -> Sequence[str | None]:
        """The text of each choice. A choice that only calls tools has None."""
        return self.gist.texts if self.gist else ()

    @property
    def is_empty(self) -> bool:
        return any(text is not None and not text.strip() for text in self.texts)

    @property
    def is_cut_short(self) -> bool:
        """Whether a choice met its limit of tokens. A row that only scores its prompt did not."""
        gist = self.gist
        return gist is not None and gist.completion_tokens > 0 and "length" in gist.finish_reasons

    @property
    def tokens(self) -> tuple[int, int]:
        """The counts of the prompt's tokens and of the generated ones."""
        return (self.gist.prompt_tokens, self.gist.completion_tokens) if self.gist else (0, 0)

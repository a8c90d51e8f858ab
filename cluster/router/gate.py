"""The request layer as the doors see it: refusals are counted, and it can be shut."""

from collections.abc import Sequence

from lockstep.cluster.stats.ledger import Ledger
from lockstep.protos.errors import LockstepError, UnavailableError
from lockstep.protos.requests import ChatPrompt, ModelInfo, Request, RequestService, RequestStream


class Gate:
    """A `RequestService` in front of another."""

    def __init__(self, service: RequestService, ledger: Ledger) -> None:
        self.shut = False
        self.entering = 0  # requests let in, but still being validated and tokenized
        self._service = service
        self._ledger = ledger

    async def start(self, request: Request) -> RequestStream:
        self.entering += 1
        try:
            if self.shut:
                raise UnavailableError("the server is stopping")
            return await self._service.start(request)
        except LockstepError as error:
            self._ledger.count_refusal(error)
            raise
        finally:
            self.entering -= 1

    async def abort(self, request_id: str) -> bool:
        return await self._service.abort(request_id)

    async def tokenize(
        self, prompt: str | ChatPrompt, add_special_tokens: bool | None = None
    ) -> list[int]:
        return await self._service.tokenize(prompt, add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return await self._service.detokenize(token_ids)

    async def model_info(self) -> ModelInfo:
        return await self._service.model_info()

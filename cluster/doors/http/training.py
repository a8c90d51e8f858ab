"""vLLM's routes for trainers and for adapters. The query `model` picks one of several models."""

import json
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from lockstep.cluster.apis.core.errors import HttpError
from lockstep.cluster.apis.core.fields import JsonObject, Strict, convert
from lockstep.cluster.doors.http.body import json_response, read_body
from lockstep.cluster.doors.http.control import refuse_web_pages
from lockstep.protos import training as commands
from lockstep.protos.errors import InvalidRequestError
from lockstep.protos.reading.checks import invalid
from lockstep.protos.training import Command, PauseMode, TrainingService, TrainingState
from lockstep.protos.version import VERSION

T = TypeVar("T")
Handler = Callable[[web.Request], Awaitable[web.Response]]

_SUCCESS = {"status": "success"}  # vLLM's clients look for this word in the reply


class PauseQuery(Strict):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class SleepQuery(Strict):
    level: int = 1
    mode: PauseMode = "abort"
    reset_connector: bool = True  # Pages in the folder are found only under their own weights.


class ResetQuery(Strict):
    reset_running_requests: bool = False
    reset_external: bool = False


class AdapterBody(Strict):
    lora_name: str
    lora_path: str = ""
    load_inplace: bool = False
    lora_int_id: int | None = None  # only a label
    is_3d_lora_weight: bool = False  # The adapter's own files say.


class InitBody(Strict):
    init_info: JsonObject


class UpdateBody(Strict):
    update_info: JsonObject


class FolderInfo(Strict):
    folder: str


class FinishBody(Strict):
    weight_version: str | None = None


class TrainingRoutes:
    """A server that was not started for training answers each of them with 404, and says why."""

    def __init__(self, service: TrainingService, enabled: bool) -> None:
        self._service = service
        self._enabled = enabled

    def routes(self) -> list[web.RouteDef]:
        handlers: dict[str, Handler] = {
            "GET /server_info": self._server_info,
            "GET /get_world_size": partial(self._tell, "world_size", lambda _: 1),
            "GET /is_paused": partial(self._tell, "is_paused", lambda state: state.paused),
            "GET /is_sleeping": partial(self._tell, "is_sleeping", lambda state: state.asleep),
            "GET /weight_info": self._weight_info,
            "POST /pause": self._pause,
            "POST /resume": partial(self._simply, commands.Resume(), {"status": "resumed"}),
            "POST /sleep": self._sleep,
            "POST /wake_up": self._wake_up,
            "POST /reset_prefix_cache": self._reset_prefix_cache,
            # Encoded pictures do not outlive their weights, so these find nothing stale.
            "POST /reset_encoder_cache": partial(self._tell, "success", lambda _: True),
            "POST /reset_mm_cache": partial(self._tell, "success", lambda _: True),
            "POST /init_weight_transfer_engine": self._join_trainer,
            "POST /shutdown_weight_transfer_engine": partial(
                self._simply, commands.LeaveTrainer(), {"message": "The trainer's group is left"}
            ),
            "POST /start_weight_update": partial(
                self._simply, commands.StartUpdate(), {"message": "The update has started"}
            ),
            "POST /update_weights": self._update_weights,
            "POST /finish_weight_update": self._finish_update,
            "POST /v1/load_lora_adapter": self._load_adapter,
            "POST /v1/unload_lora_adapter": self._unload_adapter,
        }
        routes = ((route.split(), handler) for route, handler in handlers.items())
        return [web.route(verb, path, partial(self._guard, run)) for (verb, path), run in routes]

    async def _guard(self, handler: Handler, request: web.Request) -> web.Response:
        if not self._enabled:
            raise HttpError(404, f"{request.path} needs a server with --enable-training-routes")
        if request.method == "POST":
            refuse_web_pages(request)
        return await handler(request)

    async def _send(self, request: web.Request, command: Command) -> TrainingState:
        return await self._service.train(command, request.query.get("model"))

    async def _simply(self, command: Command, reply: object, request: web.Request) -> web.Response:
        await self._send(request, command)
        return json_response(reply)

    async def _tell(
        self, key: str, read: Callable[[TrainingState], object], request: web.Request
    ) -> web.Response:
        return json_response({key: read(await self._send(request, commands.GetTrainingState()))})

    async def _server_info(self, request: web.Request) -> web.Response:
        state = await self._send(request, commands.GetTrainingState())
        return json_response({"vllm_config": json.loads(state.settings), "lockstep": VERSION})

    async def _weight_info(self, request: web.Request) -> web.Response:
        return json_response(_weights(await self._send(request, commands.GetTrainingState())))

    async def _pause(self, request: web.Request) -> web.Response:
        asked = _query(request, PauseQuery)
        mode = "wait" if asked.wait_for_inflight_requests else asked.mode
        pause = commands.Pause(mode, asked.clear_cache)
        return await self._simply(pause, {"status": "paused"}, request)

    async def _sleep(self, request: web.Request) -> web.Response:
        asked = _query(request, SleepQuery)
        await self._send(request, commands.Sleep(asked.level, asked.mode))
        return json_response({"status": "sleeping", "level": asked.level})

    async def _wake_up(self, request: web.Request) -> web.Response:
        tags = tuple(request.query.getall("tags", ()))
        asleep = (await self._send(request, commands.WakeUp(tags))).asleep
        return json_response({"status": "sleeping" if asleep else "awake", "tags": tags or None})

    async def _reset_prefix_cache(self, request: web.Request) -> web.Response:
        asked = _query(request, ResetQuery)
        reset = commands.ResetPrefixCache(asked.reset_running_requests, asked.reset_external)
        return await self._simply(reset, {"success": True}, request)

    async def _join_trainer(self, request: web.Request) -> web.Response:
        join = commands.JoinTrainer(json.dumps((await _body(request, InitBody)).init_info))
        return await self._simply(join, {"message": "The trainer's group is joined"}, request)

    async def _update_weights(self, request: web.Request) -> web.Response:
        info, gathered = (await _body(request, UpdateBody)).update_info, {"message": "Received"}
        if "folder" not in info:
            receive = commands.ReceiveTensors(update_info=json.dumps(info))
            return await self._simply(receive, gathered, request)
        folder = convert(info, FolderInfo).folder
        if await self._is_updating(request):
            try:
                return await self._simply(commands.SendFolder(folder=folder), gathered, request)
            except InvalidRequestError:
                # A refused part drops its update. So one that is still open has an id of its own,
                # and its caller may have gone for good.
                if not await self._is_updating(request):
                    raise
        # A folder is a whole update, so it needs no start and no finish.
        update_id = uuid.uuid4().hex
        for command in (commands.StartUpdate(update_id), commands.SendFolder(update_id, folder)):
            await self._send(request, command)
        return _updated(await self._send(request, commands.FinishUpdate(update_id)))

    async def _is_updating(self, request: web.Request) -> bool:
        return (await self._send(request, commands.GetTrainingState())).updating

    async def _finish_update(self, request: web.Request) -> web.Response:
        body = await _body(request, FinishBody) if request.body_exists else FinishBody()
        finish = commands.FinishUpdate(label=body.weight_version or "")
        return _updated(await self._send(request, finish))

    async def _load_adapter(self, request: web.Request) -> web.Response:
        body = await _body(request, AdapterBody)
        load = commands.LoadAdapter(body.lora_name, body.lora_path, body.load_inplace)
        return await self._simply(load, {"loaded": body.lora_name, **_SUCCESS}, request)

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        name = (await _body(request, AdapterBody)).lora_name
        reply = {"unloaded": name, **_SUCCESS}
        return await self._simply(commands.UnloadAdapter(name), reply, request)


async def _body(request: web.Request, kind: type[T]) -> T:
    return await read_body(request, partial(convert, kind=kind))


def _query(request: web.Request, kind: type[T]) -> T:
    given = {key: value.lower() for key, value in request.query.items() if key != "model"}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid("query", f"is not valid: {error!s:.300}") from None


def _weights(state: TrainingState) -> dict[str, Any]:
    label = state.label or "default"
    return {"weight_version": label, "version": state.version, "fingerprint": state.fingerprint}


def _updated(state: TrainingState) -> web.Response:
    return json_response({"message": "The weights are updated", **_weights(state)})

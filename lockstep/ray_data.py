"""A stage for Ray Data's `map_batches`, for data that outgrows one machine."""

import dataclasses
import json
import os
import secrets
import weakref
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from lockstep.client import AsyncClient
from lockstep.cluster.batch.answers import LOW_PRIORITY, Answerer, Pace
from lockstep.cluster.batch.bodies import Recipe
from lockstep.cluster.batch.ordering import windows
from lockstep.cluster.batch.outcomes import Outcome
from lockstep.cluster.batch.readers.rows import ID_COLUMN, Row, custom_id, nearest, plain_name
from lockstep.cluster.batch.schema import ReplySchema
from lockstep.cluster.batch.template import PromptTemplate
from lockstep.cluster.batch.writers.parquet import result_column
from lockstep.cluster.batch.writers.records import Results
from lockstep.options.args import EngineArgs, api_key_or_default, picked_model
from lockstep.options.text_files import read_text
from lockstep.protos.errors import ConfigError
from lockstep.protos.text.requests import RequestService
from lockstep.runtime.loop_thread import LoopThread
from lockstep.runtime.service import Runtime, is_embedded

__all__ = ["Generate"]


class Generate:
    """Adds the result columns of `lockstep batch` to each batch of rows.

    >>> dataset.map_batches(
    ...     Generate,
    ...     fn_constructor_kwargs={"model": MODEL, "body": {"max_tokens": 64}},
    ...     batch_size=1024,
    ...     num_cpus=8,
    ... )

    Each actor loads `model` with the options of `EngineArgs`, or calls the cluster at `grpc`.
    `body` holds fields of an OpenAI request. `schema` is a JSON schema, its file, or a pydantic
    model. A `seed` needs a `custom_id` in each row, since Ray Data gives rows no stable number.
    With `retry_errors`, the rows are an earlier output's, and only its error rows are run.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        grpc: str | None = None,
        api_key: str | None = None,
        ca_certs: str | None = None,
        prompt_column: str | None = None,
        prompt_template: str | None = None,
        image_column: str | None = None,
        schema: Mapping[str, Any] | str | os.PathLike[str] | type | None = None,
        embed: bool = False,
        retry_errors: bool = False,
        chat: bool = False,
        system_prompt: str | None = None,
        body: Mapping[str, Any] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if (model is None) == (grpc is None):
            raise ConfigError("give either model or grpc")
        if grpc is None and (api_key or ca_certs):
            raise ConfigError("api_key and ca_certs need grpc")
        if grpc is not None and (stray := options.keys() - {"served_model_name"}):
            raise ConfigError(f"{min(stray)} does not go with grpc")
        self._recipe = Recipe(
            prompt_column=prompt_column,
            chat=chat,
            system_prompt=system_prompt,
            defaults=dict(body or {}),
            template=None if prompt_template is None else PromptTemplate(prompt_template),
            schema=None if schema is None else _schema(schema),
            embed=embed,
            image_column=image_column,
            image_folder=Path(options.get("allowed_local_media_path") or "").expanduser(),
        ).checked()
        self._retry_errors = retry_errors
        self._seed = EngineArgs(seed=seed).seed
        self._loop: LoopThread
        self._service: RequestService
        if grpc is None:
            self._loop = runtime = _load(model or "", options)
            self._service = runtime.service
            self._pace = Pace(runtime.window, outage_timeout_s=0)  # Ray restarts a failed actor
        else:
            name = picked_model(EngineArgs(**options))
            self._service = client = AsyncClient(
                grpc, api_key_or_default(api_key), ca_certs=ca_certs, model=name
            )
            self._loop = LoopThread(on_stop=client.close)
            self._pace = Pace(priority=LOW_PRIORITY)
        weakref.finalize(self, self._loop.stop)
        self._model = self._loop.run(self._service.model_info())
        self._vector_width = self._answerer().vector_width

    def __call__(self, batch: Any) -> Any:
        """Take a batch in the numpy, pandas or pyarrow format, and return it in the same."""
        is_arrow = isinstance(batch, pa.Table)
        names = list(batch.column_names if is_arrow else batch.keys())
        kept = names[: -len(Results(self._recipe, ()).kinds)] if self._retry_errors else names
        results = Results(self._recipe, kept)
        earlier = self._earlier(batch, names[len(kept) :], results) if self._retry_errors else {}
        rows = self._rows(batch, kept)
        outcomes = self._loop.run(self._answer([row for row in rows if row.number not in earlier]))
        values = [earlier.get(r.number) or results.values(outcomes[r.number], None) for r in rows]
        # Typed, so that blocks with and without errors have one schema.
        columns = {
            name: result_column([row[place] for row in values], kind, self._vector_width)
            for place, (name, kind) in enumerate(results.kinds.items())
        }
        if is_arrow:
            batch = batch.select(range(len(kept)))
            for name, column in columns.items():
                batch = batch.append_column(name, column)
            return batch
        if isinstance(batch, Mapping):
            return {**batch, **columns}
        import pandas as pd

        return batch.assign(**{n: pd.arrays.ArrowExtensionArray(c) for n, c in columns.items()})

    def _earlier(self, batch: Any, names: list[str], results: Results) -> dict[int, list[Any]]:
        """The results of the rows that did not fail, by number."""
        if names != list(results.kinds):
            raise ConfigError(f"retry_errors needs rows that end in the columns {[*results.kinds]}")
        rows = zip(*(_arrow(batch[name]).to_pylist() for name in names), strict=True)
        return {number: list(row) for number, row in enumerate(rows) if not row[-1]}

    def _rows(self, batch: Any, names: list[str]) -> list[Row]:
        wanted = self._recipe.wanted
        if lacking := wanted.lacking(names):
            raise ConfigError(f"no column is named {lacking[0]!r}{nearest(lacking[:1], names)}")
        if wanted.prompts and not any(plain_name(name) in wanted.prompts for name in names):
            raise ConfigError(
                f"no column is named {' or '.join(wanted.prompts)}; give prompt_column"
            )
        used = [name for name in names if plain_name(name) in (*wanted.plain_names, ID_COLUMN)]
        table = pa.table({name: _arrow(batch[name]) for name in used})
        size = table.nbytes // max(1, len(table))
        rows = [Row(n, n + 1, size, values) for n, values in enumerate(table.to_pylist())]
        if self._seed is None:
            return rows
        if ID_COLUMN not in map(plain_name, names):
            raise ConfigError("seed needs a custom_id column: rows have no stable number here")
        problem = "the row has no custom_id, which seed needs"
        return [
            dataclasses.replace(row, problem=problem) if custom_id(row.values) is None else row
            for row in rows
        ]

    async def _answer(self, rows: list[Row]) -> dict[int, Outcome]:
        async def in_order_of_work() -> AsyncIterator[list[Row]]:
            for window in windows(rows, self._recipe):
                yield window

        def keep(row: Row, outcome: Outcome) -> None:
            outcomes[row.number] = outcome

        outcomes: dict[int, Outcome] = {}
        await self._answerer().answer_all(in_order_of_work(), keep)
        return outcomes

    def _answerer(self) -> Answerer:
        # Row numbers start again in each batch, so without a seed each batch draws its own.
        seed = secrets.randbits(63) if self._seed is None else self._seed
        return Answerer(self._service, self._model, self._recipe, seed, self._pace)


def _schema(given: Any) -> ReplySchema:
    if isinstance(given, str | os.PathLike):
        return ReplySchema(read_text(Path(given), "schema"), str(given))
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    if not isinstance(given, Mapping):
        raise ConfigError("schema must be a JSON schema, its file, or a pydantic model")
    return ReplySchema(json.dumps(dict(given)))


def _load(model: str | os.PathLike[str], options: dict[str, Any]) -> Runtime:
    args = EngineArgs(model, **{"disable_log_stats": True, **options})
    if args.audit_fraction:
        raise ConfigError(
            "audit_fraction needs a cluster: give it to `lockstep serve`, and give grpc"
        )
    if not is_embedded(args):
        raise ConfigError(
            "each actor of this stage is one rank: scale with Ray Data's `compute`, or start "
            "`lockstep serve` with several ranks and give grpc"
        )
    if (
        ray.is_initialized()
        and (context := ray.get_runtime_context()).worker.mode == ray.WORKER_MODE
    ):
        _keep_to_share(args, context.get_assigned_resources())  # type: ignore[no-untyped-call]
    return Runtime(args)


def _keep_to_share(args: EngineArgs, assigned: Mapping[str, float]) -> None:
    """Use what Ray gave this actor, since other actors have the rest of the node."""
    if args.num_threads is None:
        args.num_threads = max(1, int(assigned.get("CPU", 1)))
    if not (gpus := assigned.get("GPU", 0)):
        return
    if gpus > 1:
        raise ConfigError(f"num_gpus is {gpus:g}, and each actor of this stage uses one GPU")
    if args.device == "auto":  # which would fall to the CPU, and leave the GPU idle
        args.device = "cuda"
    args.gpu_memory_utilization *= gpus


def _arrow(column: Any) -> Any:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if getattr(column, "ndim", 1) > 1:  # prompts of token ids, all of one length
        column = column.tolist()
    return pa.array(column, from_pandas=True)

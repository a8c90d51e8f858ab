"""A stage for Ray Data's `map_batches`, for data that outgrows one machine."""

import dataclasses
import os
import secrets
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import Any

import pyarrow as pa
import ray

from lockstep.client import AsyncClient
from lockstep.cluster.batch.answers import LOW_PRIORITY, Answerer, Outcome, Pace
from lockstep.cluster.batch.bodies import Recipe, check_defaults
from lockstep.cluster.batch.ordering import windows
from lockstep.cluster.batch.parquet_output import ARROW_TYPES
from lockstep.cluster.batch.readers.rows import ID_COLUMN, Row, custom_id, plain_name, prompt_names
from lockstep.cluster.batch.records import result_columns, results
from lockstep.options.args import EngineArgs, api_key_or_default
from lockstep.protos.errors import ConfigError
from lockstep.protos.requests import RequestService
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
    `body` holds fields of an OpenAI request. A `seed` needs a `custom_id` in each row, since Ray
    Data gives rows no stable number.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        grpc: str | None = None,
        api_key: str | None = None,
        ca_certs: str | None = None,
        prompt_column: str | None = None,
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
        if grpc is not None and options:
            raise ConfigError(f"{min(options)} does not go with grpc")
        self._recipe = Recipe(False, prompt_column, chat, system_prompt, check_defaults(body or {}))
        self._seed = EngineArgs(seed=seed).seed
        self._loop: LoopThread
        self._service: RequestService
        if grpc is None:
            self._loop = runtime = _load(model or "", options)
            self._service = runtime.service
            self._pace = Pace(runtime.window, outage_timeout_s=0)  # Ray restarts a failed actor
        else:
            self._service = client = AsyncClient(
                grpc, api_key_or_default(api_key), ca_certs=ca_certs
            )
            self._loop = LoopThread(on_stop=client.close)
            self._pace = Pace(priority=LOW_PRIORITY)
        weakref.finalize(self, self._loop.stop)
        self._model = self._loop.run(self._service.model_info())

    def __call__(self, batch: Any) -> Any:
        """Take a batch in the numpy, pandas or pyarrow format, and return it in the same."""
        is_arrow = isinstance(batch, pa.Table)
        names = list(batch.column_names if is_arrow else batch.keys())
        outcomes = self._loop.run(self._answer(self._rows(batch, names)))
        values = [results(outcome, None) for outcome in outcomes]
        # Typed, so that blocks with and without errors have one schema.
        columns = {
            name: pa.array([row[place] for row in values], ARROW_TYPES[kind])
            for place, (name, kind) in enumerate(result_columns(names).items())
        }
        if is_arrow:
            for name, column in columns.items():
                batch = batch.append_column(name, column)
            return batch
        if isinstance(batch, Mapping):
            return {**batch, **columns}
        import pandas as pd

        return batch.assign(**{n: pd.arrays.ArrowExtensionArray(c) for n, c in columns.items()})

    def _rows(self, batch: Any, names: list[str]) -> list[Row]:
        wanted = prompt_names(self._recipe.prompt_column)
        if not any(plain_name(name) in wanted for name in names):
            raise ConfigError(f"no column is named {' or '.join(wanted)}; give prompt_column")
        used = [name for name in names if plain_name(name) in (*wanted, ID_COLUMN)]
        table = pa.table({name: _arrow(batch[name]) for name in used})
        rows = [
            Row(number, number + 1, table.nbytes // len(table), values)
            for number, values in enumerate(table.to_pylist())
        ]
        if self._seed is None:
            return rows
        if ID_COLUMN not in map(plain_name, names):
            raise ConfigError("seed needs a custom_id column: rows have no stable number here")
        problem = "the row has no custom_id, which seed needs"
        return [
            dataclasses.replace(row, problem=problem) if custom_id(row.values) is None else row
            for row in rows
        ]

    async def _answer(self, rows: list[Row]) -> list[Outcome]:
        async def in_order_of_work() -> AsyncIterator[Row]:
            for window in windows(rows, self._recipe):
                for row in window:
                    yield row

        def keep(row: Row, outcome: Outcome) -> None:
            outcomes[row.number] = outcome

        outcomes: dict[int, Outcome] = {}
        # Row numbers start again in each batch, so without a seed each batch draws its own.
        seed = secrets.randbits(63) if self._seed is None else self._seed
        answerer = Answerer(self._service, self._model, self._recipe, seed, self._pace)
        await answerer.answer_all(in_order_of_work(), keep)
        return [outcomes[row.number] for row in rows]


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
    if args.num_threads is None and ray.is_initialized():
        context = ray.get_runtime_context()
        if context.worker.mode == ray.WORKER_MODE:  # other actors share the node's cores
            assigned = context.get_assigned_resources()  # type: ignore[no-untyped-call]
            args.num_threads = max(1, int(assigned.get("CPU", 1)))
    return Runtime(args)


def _arrow(column: Any) -> Any:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if getattr(column, "ndim", 1) > 1:  # prompts of token ids, all of one length
        column = column.tolist()
    return pa.array(column, from_pandas=True)

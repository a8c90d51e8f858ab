"""Starts one rank of a group. Every rank makes the same collective calls here, in one order."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from lockstep.kernels.inputs import StepLimits
from lockstep.kernels.interface import Exchange, Kernels, Step
from lockstep.protos.config import CacheConfig, GroupConfig, SpeculativeConfig
from lockstep.protos.errors import ModelError
from lockstep.protos.model import ModelBundle
from lockstep.workers.architectures.families import describe
from lockstep.workers.architectures.page_tables import table_windows
from lockstep.workers.architectures.towers.layout import TowerLayout
from lockstep.workers.engine.cache.layout import PoolLayout
from lockstep.workers.engine.cache.manager import CacheManager
from lockstep.workers.engine.engine import Engine, engine_depth
from lockstep.workers.engine.sampling.grammar import GrammarCompiler
from lockstep.workers.engine.scheduling.pictures import with_room_for_pictures
from lockstep.workers.engine.scheduling.replays import with_room_for_replays
from lockstep.workers.engine.scheduling.scheduler import Scheduler
from lockstep.workers.engine.speculation.drafters import ModelDrafter, NgramDrafter
from lockstep.workers.engine.speculation.heads import HeadDrafter
from lockstep.workers.engine.speculation.speculator import Drafter, Speculator
from lockstep.workers.engine.step.picks import TokenRange
from lockstep.workers.loading.fit import check_fit
from lockstep.workers.loading.vision import asks_for_pictures, go_without_tower, tower_layout
from lockstep.workers.models.decoder import Decoder, load_decoder
from lockstep.workers.models.head_builder import load_draft_head
from lockstep.workers.rank.backends import build_kernels, kv_dtype_of, return_memory, startup_errors
from lockstep.workers.rank.host import HostShare
from lockstep.workers.rank.memory.cache_sizes import size_caches
from lockstep.workers.rank.memory.slots import seats_for
from lockstep.workers.rank.orders import Follower, Leader, Stop, encode
from lockstep.workers.rank.paging import OwnCaches, Paging
from lockstep.workers.rank.peers import Peers, Stage
from lockstep.workers.rank.runner import ModelRunner
from lockstep.workers.rank.tower_trial import TowerTrialError, check_tower, tower_trial

__all__ = ["HostShare", "start_engine", "start_follower"]

logger = logging.getLogger(__name__)

# Prompt logprobs and drafts use the logit rows that running sequences leave spare.
_FEWEST_LOGIT_ROWS = 64
# The rows at which a step's arithmetic takes about as long as reading its weights.
_BALANCE_ROWS = {"cpu": 8.0, "cuda": 128.0}
_ALONE = HostShare()


@dataclass(frozen=True)
class _Rank:
    """What leaders and followers both have."""

    kernels: Kernels
    layout: PoolLayout
    runners: list[ModelRunner]  # the served model, then in the last stage any draft model or head
    decoders: list[Decoder]  # likewise
    slots: int  # that each has, if it is recurrent
    paging: Paging | None  # if its pages can go anywhere
    tower: TowerLayout | None


def start_engine(
    bundle: ModelBundle,
    config: GroupConfig,
    exchange: Exchange | None = None,
    host: HostShare = _ALONE,
    stage: Stage | None = None,
    with_tower: bool | None = None,
) -> Engine:
    """Load the leader's share of the model, and make the group's engine.

    In a pipeline, `exchange` joins the ranks of one stage, and the leader's is the last.
    `with_tower` is what an earlier load found. With None, a vision tower is loaded if it can be.
    """
    peers, lora = Peers(exchange, stage), bundle.model.config.lora
    model, stages = bundle.model, peers.stage.count
    rank = _start_rank(bundle, config, peers, host, with_tower)
    executors = [Leader(runner, peers, index) for index, runner in enumerate(rank.runners)]
    architecture = describe(model.hf_config)
    whole = architecture.takes_whole_prompts
    cache = CacheManager(rank.layout, config.cache.enable_prefix_caching and not whole)
    speculator = None
    if (speculative := config.speculative) is not None:
        drafter: Drafter = NgramDrafter(
            speculative.prompt_lookup_min, speculative.prompt_lookup_max
        )
        if bundle.draft is not None:
            served, draft = rank.decoders
            cost = draft.weight_bytes / (stages * served.weight_bytes)
            if bundle.draft_head:
                drafter = HeadDrafter(executors[1], cache, cost, draft.token_ids)
            else:
                slots = rank.slots if draft.state_slot_bytes else 0
                drafter = ModelDrafter(executors[1], cache, bundle.draft.max_model_len, cost, slots)
        speculator = _speculator(drafter, speculative, config.device.device)
    return Engine(
        executors[0],
        Scheduler(
            cache,
            lora.max_loras if lora else 0,
            stages,
            whole=whole,
            paged=architecture.is_causal,
            tower=rank.tower,
        ),
        TokenRange(model.vocab_size, model.eos_token_ids),
        model.max_model_len,
        grammars=GrammarCompiler(
            bundle.tokenizer.tokenizer_json, model.vocab_size, model.eos_token_ids
        ),
        speculator=speculator,
        load_adapter=executors[0].load_adapter if lora else None,
        check_weights=executors[0].check_weights if config.audit_fraction else None,
        encode=executors[0].encode,
        launch=executors[0].launch if stages > 1 else None,
        open_store=rank.paging.open_store if rank.paging else None,
        background=config.device.device == "cuda",
        pools=architecture.pooling is not None,
        on_close=partial(_stop_rank, rank, peers),
    )


def start_follower(
    bundle: ModelBundle,
    config: GroupConfig,
    exchange: Exchange | None,
    host: HostShare = _ALONE,
    stage: Stage | None = None,
    with_tower: bool | None = None,
) -> Follower:
    """Load another rank's share of the model."""
    peers = Peers(exchange, stage)
    rank = _start_rank(bundle, config, peers, host, with_tower)
    return Follower(rank.runners, peers, partial(_stop_rank, rank, Peers()))


def step_limits(config: GroupConfig, max_model_len: int, page_tables: int) -> StepLimits:
    """The largest step that the scheduler will plan."""
    max_tokens, page_size = config.scheduler.max_num_batched_tokens, config.cache.block_size
    max_seqs = min(config.scheduler.max_num_seqs, max_tokens)
    depth = config.speculative.num_speculative_tokens if config.speculative else 0
    return StepLimits(
        max_tokens=max_tokens,
        max_seqs=max_seqs,
        max_logit_rows=min(max_tokens, max(max_seqs + depth, _FEWEST_LOGIT_ROWS)),
        max_pages_per_seq=-(-max_model_len // page_size),
        page_size=page_size,
        page_tables=page_tables,
    )


def _start_rank(
    bundle: ModelBundle, config: GroupConfig, peers: Peers, host: HostShare, with_tower: bool | None
) -> _Rank:
    """Unless it is told, it goes without a tower that fails and that nobody has asked for."""
    check_fit(bundle, config)
    model = bundle.model
    text_alone = replace(bundle, model=replace(model, vision=None))
    if with_tower is False:
        return _try_rank(text_alone, config, peers, host)
    if with_tower or model.vision is None or asks_for_pictures(model.config):
        return _try_rank(bundle, config, peers, host)
    try:
        return _try_rank(bundle, config, peers, host, partial(tower_trial, peers))
    except TowerTrialError as error:
        fault = str(error)
    return_memory(config.device)
    rank = _try_rank(text_alone, config, peers, host)
    if peers.is_leader:
        go_without_tower(model.config, model.name, fault)
    return rank


@startup_errors()
def _try_rank(
    bundle: ModelBundle,
    config: GroupConfig,
    peers: Peers,
    host: HostShare,
    trial: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> _Rank:
    exchange, stage = peers.exchange, peers.stage
    models = [(bundle.model, peers)]
    if bundle.draft is not None and stage.is_last:
        # Whole and beside the leader, so that a guess does not wait for a lap of the pipeline.
        models.append((bundle.draft, Peers(exchange)))
    max_len = bundle.model.max_model_len
    architecture = describe(bundle.model.hf_config)
    windows = table_windows(architecture, stage.count, max_len)
    # A draft model needs every page (see `ModelDrafter`), and a head those of the first table.
    if bundle.draft is not None and not (bundle.draft_head and windows[0] is None):
        windows = (None,)
    if architecture.takes_whole_prompts:  # no window can give a page back within one step
        windows = (None,)
    limits = step_limits(config, max_len, len(windows))
    if not architecture.is_causal:  # a sequence's one page holds nothing
        limits = replace(limits, page_size=max_len, max_pages_per_seq=1)
    kv_dtype = kv_dtype_of(config.cache, config.device, bundle.model.dtype)
    kernels = build_kernels(config.device, bundle.model.dtype, host)
    largest = with_room_for_replays(limits) if config.audit_fraction else limits
    if architecture.takes_whole_prompts:  # a prompt may overrun the budget, and so may a replay
        overrun = max_len * (2 if config.audit_fraction else 1)
        largest = replace(largest, max_tokens=largest.max_tokens + overrun)
    if tower := tower_layout(bundle.model, limits.max_tokens):
        largest = with_room_for_pictures(largest, tower)
    with trial():
        loaded = _load(bundle, kernels, largest, peers, tower)
    depth = engine_depth(stage.count, config.device.device == "cuda", bool(config.speculative))
    unsized = PoolLayout(limits, 0, 0, windows, depth, lookahead=int(bundle.draft_head is not None))
    unsized = replace(unsized, overdraft=tower.overdraft if tower else 0)
    sizes = size_caches(kernels, loaded, config, kv_dtype, max_len, unsized, host, peers, trial)
    with trial():
        check_tower(loaded[0][0].tower, bundle.model.name)
    slots = sizes.slots if architecture.is_recurrent else 0
    if slots:
        limits = replace(limits, max_seqs=seats_for(slots, limits.max_seqs))
    layout = replace(
        unsized,
        limits=limits,
        num_pages=sizes.pages,
        table_pages=sizes.table_pages,
        state_slots=slots,
        caps_sequences=config.cache.num_gpu_blocks_override is not None,
    )
    all_slots = sizes.slots + (config.audit_fraction > 0)
    runners = [
        ModelRunner(kernels, *parts, layout.pool_pages, kv_dtype, holders, all_slots)
        for parts, (_, holders) in zip(loaded, models, strict=True)
    ]
    for (model, _), runner in zip(models, runners, strict=True):
        runner.warm_up(model.name)
    if config.audit_fraction:  # a draft model cannot change a reply, so it needs none
        runners[0].take_checksums()
    _check_adapters(bundle, runners[0])
    if peers.is_leader:
        logger.info("Kernels: %s", kernels.description)
        table_page_bytes = sum(d.kv_page_bytes(kv_dtype, of_one_table=True) for d, _ in loaded)
        if architecture.is_causal:
            _log_pool(layout, kv_dtype, table_page_bytes, max_len)
        elif config.cache != CacheConfig():
            logger.info("An encoder keeps no KV cache, so the cache's options have no effect")
        if slots:
            _log_slots(layout, sum(d.state_slot_bytes for d, _ in loaded), config)
    paging = None
    caches_prefixes = config.cache.enable_prefix_caching and not architecture.takes_whole_prompts
    if caches_prefixes and (config.cache.has_tiers or host.address):
        keepers = runners if bundle.draft_head else runners[:1]
        caches = OwnCaches(kernels, keepers, limits.page_size, kv_dtype)
        address = host.address or "127.0.0.1"
        paging = Paging(caches, bundle, config.cache, layout, kv_dtype, peers, address)
    decoders = [decoder for decoder, _ in loaded]
    return _Rank(kernels, layout, runners, decoders, sizes.slots, paging, tower)


def _load(
    bundle: ModelBundle,
    kernels: Kernels,
    limits: StepLimits,
    peers: Peers,
    tower: TowerLayout | None,
) -> list[tuple[Decoder, Step]]:
    """The served model, and in the last stage any draft model or head, each with its own step."""
    stage, step = peers.stage, kernels.new_step(limits)
    served = load_decoder(
        bundle.model,
        kernels,
        step,
        peers.exchange,
        stage=stage.index,
        stages=stage.count,
        tower=tower,
    )
    if bundle.draft is None or not stage.is_last:
        return [(served, step)]
    draft_step = kernels.new_step(replace(limits, page_tables=1, pictures=False))
    if bundle.draft_head is None:
        draft = load_decoder(bundle.draft, kernels, draft_step, peers.exchange)
    else:
        draft = load_draft_head(bundle.draft, bundle.draft_head, served, draft_step)
    return [(served, step), (draft, draft_step)]


def _stop_rank(rank: _Rank, followers: Peers) -> None:
    followers.order(encode(Stop()))
    if rank.paging:
        rank.paging.close()
    # NCCL cannot be shut down while CUDA graphs hold its collectives.
    if close := getattr(rank.kernels, "close", None):
        close()


def _check_adapters(bundle: ModelBundle, runner: ModelRunner) -> None:
    """Load each named adapter once, so that a broken one stops the start."""
    for name, adapter in bundle.adapters.items():
        if fault := runner.load_adapter(0, adapter):
            raise ModelError(f"the adapter {name!r} did not load: {fault}")


def _log_pool(
    layout: PoolLayout, kv_dtype: torch.dtype, table_page_bytes: int, max_model_len: int
) -> None:
    size, kept = layout.limits.page_size, sum(w or max_model_len for w in layout.windows)
    tokens = layout.longest_pages * size
    logger.info(
        "KV cache: %d pages of %d tokens in %s (%.2f GiB a rank), for %.1f sequences of %d tokens",
        layout.num_pages,
        size,
        str(kv_dtype).removeprefix("torch."),
        layout.pool_pages * table_page_bytes / 2**30,
        tokens / max_model_len if tokens < max_model_len else layout.pool_pages * size / kept,
        max_model_len,
    )
    if tokens < max_model_len:
        logger.warning(
            "The KV cache limits a sequence to %d tokens, below the model's %d",
            tokens,
            max_model_len,
        )


def _log_slots(layout: PoolLayout, slot_bytes: int, config: GroupConfig) -> None:
    slots, seats = layout.state_slots, layout.limits.max_seqs
    logger.info(
        "Recurrent state: %d slots of %.2f MiB (%.2f GiB a rank)",
        slots,
        slot_bytes / 2**20,
        slots * slot_bytes / 2**30,
    )
    if seats < min(config.scheduler.max_num_seqs, layout.limits.max_tokens):
        logger.warning(
            "The memory for recurrent state lets %d sequences run at once, below --max-num-seqs %d",
            seats,
            config.scheduler.max_num_seqs,
        )


def _speculator(drafter: Drafter, config: SpeculativeConfig, device: str) -> Speculator:
    speculator = Speculator(drafter, config.num_speculative_tokens, _BALANCE_ROWS[device])
    if not speculator.can_pay():
        logger.warning(
            "The draft model is %.0f%% of the served model's size, so drafting would only slow "
            "it down and stays off: choose a smaller one",
            100 * drafter.cost,
        )
    return speculator

"""The options of each of a server's models: at its start, and at a later deploy."""

import logging
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from lockstep.cluster.supervision.recipes import Options, Recipes
from lockstep.lora.request import place_of
from lockstep.options.args import ServerArgs, given_in, hints_in
from lockstep.options.cluster_wide import CLUSTER_WIDE, refuse_cluster_wide
from lockstep.options.configure import cluster_config
from lockstep.options.kinds import listed, option_types
from lockstep.options.text_files import TEXT_FILES, TEXTS, files_in, with_texts
from lockstep.protos import config
from lockstep.protos.errors import ConfigError

logger = logging.getLogger(__name__)

# These describe the hosts, so a model that joins a server of one model takes them from it.
_OF_THE_HOSTS = ("device", "download_dir", "num_threads", "otlp_traces_endpoint")
# These run code on the hosts, reach their files or their network, or show others' prompts.
_GUARDED = (
    "trust_remote_code",
    "download_dir",
    "kv_cache_dir",
    "allowed_local_media_path",
    "allowed_media_domains",
    "otlp_traces_endpoint",
    "enable_log_requests",
)
_SOURCES = ("model", "revision", "tokenizer", "tokenizer_revision")
_FOLDERS = ("download_dir", "kv_cache_dir", "allowed_local_media_path")


def plan(args: ServerArgs) -> tuple[list[config.ClusterConfig], Recipes]:
    """The config of each model that a server starts with, and the means to deploy others."""
    given = given_in(args)
    common = {name: value for name, value in given.items() if name in CLUSTER_WIDE - {"models"}}
    shared = {name: value for name, value in given.items() if name not in CLUSTER_WIDE}
    if args.models is None:
        configs, own = [cluster_config(args)], [shared]
        shared = {name: shared[name] for name in _OF_THE_HOSTS if name in shared}
    else:
        _check_beside_models(args)
        _log_hints(args)
        shared, configs, own = with_texts(shared), [], []
        for number, entry in enumerate(args.models):
            try:
                own.append(_over(shared, model_options(entry, log_hints=True)))
                configs.append(cluster_config(ServerArgs(**common, **own[-1])))
            except ConfigError as error:
                raise ConfigError(f"models[{number}]: {error}") from None
    # A deploy's options are read in an actor, from which Ray may hide the GPUs.
    on_gpu = [each.group for each in configs if each.group.device.device == "cuda"]
    step_tokens = on_gpu[0].scheduler.max_num_batched_tokens if on_gpu else None
    revise = partial(_revise, step_tokens)
    return configs, Recipes(revise, with_places(shared), tuple(map(_as_started, own, configs)))


def model_options(options: Mapping[str, Any], log_hints: bool = False) -> dict[str, Any]:
    """One model's options, checked and under their own names. None asks for the default."""
    spelled = {str(name).replace("-", "_"): value for name, value in options.items()}
    refuse_cluster_wide(spelled)
    checked = ServerArgs(**spelled)
    if log_hints:
        _log_hints(checked)
    named = spelled.keys() & option_types(ServerArgs).keys() - {"model"}
    return dict.fromkeys(named) | given_in(checked)


def name_in(options: Options) -> str:
    """The name that these options serve their model under, or nothing if they give none."""
    return next(iter(listed(options.get("served_model_name") or options.get("model"))), "")


def portable(options: Mapping[str, Any]) -> dict[str, Any]:
    """A deploy's options as another process can use them, whatever its working directory."""
    own = model_options(options, log_hints=True)
    if own.get("model") and not own.get("served_model_name"):
        own["served_model_name"] = own["model"]  # as it was written
    return with_places(with_texts(own))


def with_places(options: Options) -> dict[str, Any]:
    """With an absolute path for each folder that they name."""
    places = dict(options)
    for name in ("model", "tokenizer"):
        if places.get(name):
            places[name] = place_of(places[name])
    for name in _FOLDERS:
        if places.get(name):
            places[name] = os.path.abspath(os.path.expanduser(places[name]))
    if isinstance(draft := (places.get("speculative_config") or {}).get("model"), str):
        places["speculative_config"] = {**places["speculative_config"], "model": place_of(draft)}
    if modules := places.get("lora_modules"):
        pairs = (entry.partition("=") for entry in listed(modules))
        places["lora_modules"] = [name + sign + (x and place_of(x)) for name, sign, x in pairs]
    return places


def _revise(
    gpu_step_tokens: int | None, before: Options, asked: Options, guarded: bool
) -> tuple[Options, config.ClusterConfig]:
    """The options of a name once `asked` is deployed over those that it had."""
    asked = model_options(asked, log_hints=True)
    _check_no_files(asked)
    kept = dict(before)
    if asked.get("model") not in (None, before.get("model")):
        kept.pop("revision", None)  # it belongs to the other repository
        if "tokenizer" not in kept:
            kept.pop("tokenizer_revision", None)
    names = listed(asked.get("served_model_name") or asked.get("model"))
    had = listed(before.get("served_model_name"))
    options = _over(kept, asked) | {"served_model_name": had if names == had[:1] else names}
    if guarded:
        _check_guarded(before, options)
    if (device := options.get("device", "auto")) == "auto":
        device = "cuda" if gpu_step_tokens else "cpu"
    defaults = {"max_num_batched_tokens": gpu_step_tokens} if device == "cuda" else {}
    # With an address, no card is looked for here. Each rank checks its own.
    whole: dict[str, Any] = {**defaults, **options, "device": device, "address": "auto"}
    return options, cluster_config(ServerArgs(**whole))


def _over(base: Options, options: Options) -> dict[str, Any]:
    return {name: value for name, value in {**base, **options}.items() if value is not None}


def _as_started(options: Options, started: config.ClusterConfig) -> Options:
    """With its names and its texts as they were read, since a file may since have changed."""
    texts = {name: getattr(started.requests, name) for name in TEXTS}
    names = list(started.requests.names_of(started.model.model))
    fixed = {**options, **texts, "served_model_name": names}
    fixed |= dict.fromkeys(TEXT_FILES)
    return with_places({name: value for name, value in fixed.items() if value is not None})


def _check_beside_models(args: ServerArgs) -> None:
    if not args.models:
        raise ConfigError("models is empty: give it an entry, or leave it out and give model")
    for name in ("model", "served_model_name", "lora_modules"):
        if getattr(args, name):
            raise ConfigError(f"{name} cannot be given beside models: put it in one of the entries")


def _check_no_files(asked: Options) -> None:
    for name in files_in(asked):
        raise ConfigError(f"{name}: a server reads no text file for a client; send the text itself")


def _check_guarded(before: Options, options: Options) -> None:
    """The one key of a server with no admin key is in every application's hands."""
    changed = [name for name in _GUARDED if options.get(name) and options[name] != before.get(name)]
    if options.get("trust_remote_code") and any(options.get(x) != before.get(x) for x in _SOURCES):
        changed.append("trust_remote_code")
    if changed:
        raise ConfigError(
            f"{changed[0]} reaches beyond the model, so deploying with it needs the server to have "
            "an --admin-key. Or deploy through Ray, with --address."
        )


def _log_hints(args: ServerArgs) -> None:
    for hint in hints_in(args):
        logger.info(hint)

"""`lockstep bench`: offline throughput, or load on a server."""

import argparse
import math
import random
from pathlib import Path
from typing import Any

from lockstep.bench import report
from lockstep.bench.workloads import WORKLOADS, Workload
from lockstep.options.args import EngineArgs, api_key_or_default
from lockstep.options.flags import MAIN_OPTIONS, add_flags, options_of
from lockstep.protos.errors import ConfigError, LockstepError

_LENGTH = 128
_OFFLINE_DEFAULTS = {"workload": None, "baseline": None, "repeats": 3}
_SERVING_DEFAULTS = {
    "api_key": None,
    "request_rate": math.inf,
    "length_spread": 0.5,
    "vocab_size": 30_000,
    "slo_ttft_ms": 2000.0,
    "slo_tpot_ms": 200.0,
}


def _within(kind: type, least: float, most: float) -> Any:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most}")
        return value

    parse.__name__ = kind.__name__
    return parse


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure offline throughput, or put load on a server",
        usage="lockstep bench (--model MODEL | --url URL | --grpc HOST:PORT) [options]",
    )
    count, positive = _within(int, 1, 1_000_000), _within(float, 1e-3, math.inf)
    parser.add_argument("--num-prompts", type=count, metavar="N", help="(default: 32)")
    parser.add_argument("--input-len", type=count, metavar="N", help=f"(default: {_LENGTH})")
    parser.add_argument("--output-len", type=count, metavar="N", help=f"(default: {_LENGTH})")
    parser.add_argument("--prefix-len", type=count, metavar="N", help="tokens shared by all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them here")

    add = parser.add_argument_group("offline", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--workload",
        nargs="+",
        action="extend",
        choices=WORKLOADS,
        help="instead of the lengths above",
    )
    add("--baseline", choices=["transformers"], help="time this too, in alternation")
    add("--repeats", type=count, metavar="N", help="the median of this many (default: 3)")

    serving = parser.add_argument_group("serving", argument_default=argparse.SUPPRESS)
    target = serving.add_mutually_exclusive_group()
    target.add_argument("--url", help="any OpenAI-compatible server")
    target.add_argument("--grpc", metavar="HOST:PORT", help="a Lockstep cluster")
    add = serving.add_argument
    add("--api-key", metavar="KEY", help="with --grpc, else LOCKSTEP_API_KEY")
    add("--request-rate", type=positive, metavar="N", help="per second (default: all at once)")
    add("--length-spread", type=_within(float, 0, 1), metavar="SHARE", help="(default: 0.5)")
    add("--vocab-size", type=_within(int, 4, 2**31), metavar="N", help="(default: 30000)")
    add("--slo-ttft-ms", type=positive, metavar="MS", help="for goodput (default: 2000)")
    add("--slo-tpot-ms", type=positive, metavar="MS", help="for goodput (default: 200)")
    add_flags(parser, EngineArgs, MAIN_OPTIONS)
    parser.set_defaults(run=bench)


def bench(given: argparse.Namespace) -> None:
    report.check_outputs(given.json, given.plot)
    options = options_of(given, EngineArgs)
    serving = "url" in given or "grpc" in given
    if serving:
        stray = [*_OFFLINE_DEFAULTS, *options.keys() - {"model", "seed"}]
    else:
        stray = list(_SERVING_DEFAULTS)
    for name in stray:
        if name in given:
            mode = "an offline run" if serving else "--url or --grpc"
            raise ConfigError(f"--{name.replace('_', '-')} is for {mode}")
    args = argparse.Namespace(**{**_OFFLINE_DEFAULTS, **_SERVING_DEFAULTS, **vars(given)})
    results = _serving(args, options) if serving else _offline(args, options)
    report.publish(results, args.json, args.plot)
    if serving and not results["completed"]:
        raise LockstepError("no request succeeded")


def _shape(args: argparse.Namespace) -> Workload:
    return Workload(
        "custom",
        args.num_prompts or 32,
        args.input_len or _LENGTH,
        args.output_len or _LENGTH,
        args.prefix_len or 0,
    )


def _offline(args: argparse.Namespace, options: dict[str, Any]) -> report.Report:
    from lockstep.bench.offline import measure_throughput

    custom = args.num_prompts or args.input_len or args.output_len or args.prefix_len
    if custom and args.workload:
        raise ConfigError("give --workload or lengths, not both")
    names = args.workload or ("one-stream", "prompt", "batch")
    workloads = [_shape(args)] if custom else [WORKLOADS[name] for name in names]
    return measure_throughput(options, workloads, args.repeats, args.baseline is not None)


def _serving(args: argparse.Namespace, options: dict[str, Any]) -> report.Report:
    import asyncio

    from lockstep.bench import serving

    shape, seed = _shape(args), EngineArgs(**options).seed
    load = serving.Load(
        requests=shape.sequences,
        rate_per_s=args.request_rate,
        input_tokens=shape.input_tokens,
        output_tokens=shape.output_tokens,
        spread=args.length_spread,
        prefix_tokens=shape.prefix_tokens,
        vocab_size=args.vocab_size,
        # New prompts each time, or a second run would find the first in the server's cache.
        seed=random.getrandbits(32) if seed is None else seed,
        slo_ttft_s=args.slo_ttft_ms / 1e3,
        slo_tpot_s=args.slo_tpot_ms / 1e3,
    )
    if "url" in args:  # it may be anyone's server, so our key is not sent unasked
        sender = serving.openai_sender(args.url, options.get("model"), args.api_key)
    else:
        key = api_key_or_default(args.api_key)
        sender = serving.grpc_sender(args.grpc, options.get("model"), key)

    async def run() -> report.Report:
        async with sender as send:
            return await serving.run_load(send, load)

    finite = {name: value for name, value in vars(load).items() if value != math.inf}
    return {"load": finite, **asyncio.run(run())}

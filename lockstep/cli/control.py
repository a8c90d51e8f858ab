"""The commands that show and change a running cluster, by its HTTP door or through Ray."""

import argparse
import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from lockstep.cli.control_client import ControlClient
from lockstep.cli.status import status_table
from lockstep.options.args import Port, ServerArgs, api_key_or_default
from lockstep.options.flags import MAIN_OPTIONS, add_flags, flags_of
from lockstep.options.kinds import convert
from lockstep.protos.config import DeploymentConfig, DoorConfig
from lockstep.protos.errors import ConfigError, LockstepError

logger = logging.getLogger(__name__)

# These say how to reach the cluster, although `lockstep serve` has options of the same names.
_CONNECTION = ("host", "port", "api_key", "admin_key", "ssl_ca_certs", "address", "name")
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_commands(commands: Any) -> None:
    status_parser = commands.add_parser("status", help="show a running cluster")
    status_parser.add_argument("--json", action="store_true", help="print what /status returns")
    status_parser.add_argument(
        "--watch",
        nargs="?",
        const=1.0,
        type=float,
        metavar="SECONDS",
        help="add rates and latencies, and show it all again this often (1) until Ctrl-C",
    )
    status_parser.set_defaults(run=status)
    scale_parser = commands.add_parser("scale", help="change a running cluster's number of groups")
    scale_parser.add_argument("replicas", type=int, metavar="N", help="the number of groups")
    scale_parser.add_argument(
        "--served-model-name", metavar="NAME", help="whose groups, if it serves several models"
    )
    scale_parser.set_defaults(
        run=lambda args: _cluster(args).scale(args.replicas, args.served_model_name)
    )
    _add_deploy(commands)
    undeploy_parser = commands.add_parser("undeploy", help="remove a model from a running cluster")
    undeploy_parser.add_argument("served", metavar="NAME", help="the name that it is served under")
    undeploy_parser.set_defaults(run=lambda args: _cluster(args).undeploy(args.served))
    stop_parser = commands.add_parser("stop", help="finish the requests in flight, then stop")
    stop_parser.set_defaults(run=lambda args: _cluster(args).stop())
    for parser in (status_parser, scale_parser, undeploy_parser, stop_parser):
        parser.add_argument("--host", help=f"the server's address (default: {DoorConfig.host})")
        parser.add_argument("--port", type=int, help=f"its HTTP port (default: {DoorConfig.port})")
        parser.add_argument("--url", help="instead of those two, such as https://HOST:PORT")
        parser.add_argument("--api-key", metavar="KEY", help="else LOCKSTEP_API_KEY")
        parser.add_argument("--admin-key", metavar="KEY", help="else LOCKSTEP_ADMIN_KEY")
        parser.add_argument("--ssl-ca-certs", metavar="FILE", help="who signed its certificate")
        parser.add_argument("--address", help="find it through this Ray instead; else RAY_ADDRESS")
        parser.add_argument("--name", help="its name on that Ray")


def _add_deploy(commands: Any) -> None:
    parser = commands.add_parser(
        "deploy",
        help="add a model to a running cluster, or roll one over to new weights or options",
        description="Add a model, or roll its name over, and return when it serves. A name keeps "
        "the options that are not given. --host, --port, --url, --address and --name find the "
        "cluster, as they do for `lockstep scale`.",
        usage="lockstep deploy [MODEL] --served-model-name NAME [options]",
    )
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--reset", action="store_true", help="keep none of the name's options")
    parser.add_argument("--url", help="instead of --host and --port, such as https://HOST:PORT")
    shown = {*MAIN_OPTIONS, *_CONNECTION, "served_model_name", "min_replicas", "max_replicas"}
    add_flags(parser, ServerArgs, shown)
    parser.set_defaults(run=deploy)


def deploy(args: argparse.Namespace) -> None:
    from lockstep.options.models import portable

    flags = flags_of(args, ServerArgs)
    where = argparse.Namespace(url=args.url, **{x: flags.pop(x, None) for x in _CONNECTION})
    if args.model_tag is not None and flags.setdefault("model", args.model_tag) != args.model_tag:
        raise ConfigError(f"two models are named: {args.model_tag} and {flags['model']}")
    from_file = _in_file(Path(args.config), flags) if "config" in args else {}
    options = portable(from_file | flags)
    if not options.get("served_model_name"):
        raise ConfigError("give MODEL, before any flag that takes a list, or --served-model-name")
    model = _cluster(where).deploy(options, args.reset)
    print(f"{model['name']}: edition {model['edition']}, fingerprint {model['fingerprint']}")


def _in_file(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """A config file's options for a model. Of several, `--served-model-name` picks the entry."""
    from lockstep.options.cluster_wide import CLUSTER_WIDE
    from lockstep.options.config_file import read_config
    from lockstep.options.models import name_in

    options = read_config(path, ServerArgs)
    entries: dict[str, dict[str, Any]] = {name_in(x): x for x in options.pop("models", ())}
    if wide := sorted(options.keys() & CLUSTER_WIDE):
        logger.info("%s: a deploy changes none of %s", path, ", ".join(wide))
    if entries and name_in(flags) not in entries:
        raise ConfigError(f"{path} has models: give --served-model-name {' or '.join(entries)}")
    shared = {name: value for name, value in options.items() if name not in wide}
    return shared | entries.get(name_in(flags), {})


def status(args: argparse.Namespace) -> None:
    if args.watch is not None and not 0.1 <= args.watch <= 3600:
        raise ConfigError(f"--watch {args.watch:g}: expected 0.1 to 3600 seconds")
    cluster = _cluster(args)
    through_ray = not isinstance(cluster, ControlClient)
    if args.watch is not None:
        if through_ray:
            cluster.close()
        _watch(_door(cluster.http_url, args) if through_ray else cluster, args.watch, args.json)
    report = cluster.status()
    print(json.dumps(report, indent=2) if args.json else status_table(report))


def _watch(door: ControlClient, interval_s: float, as_json: bool) -> NoReturn:
    """Once the cluster has answered, an outage is shown and waited out."""
    from lockstep.cli.watch import Window, figures_table

    window, answered = Window(), False
    while True:
        try:
            report = door.status()
            report["figures"] = window.add(door.metrics(), time.monotonic())
            frame, answered = f"{status_table(report)}\n\n{figures_table(report['figures'])}", True
        except LockstepError as error:
            if not answered:
                raise
            report, frame = {"error": str(error)}, str(error)
        frame = f"{_CLEAR_SCREEN * sys.stdout.isatty()}{time.strftime('%H:%M:%S')}  {frame}\n"
        print(json.dumps(report) if as_json else frame, flush=True)
        time.sleep(interval_s)


def _cluster(args: argparse.Namespace) -> Any:
    by_door = args.url or args.host or args.port is not None
    if (by_door and (args.address or args.name)) or (args.url and (args.host or args.port)):
        raise ConfigError("give one of --url, --host and --port, or --address and --name")
    address = args.address or os.environ.get("RAY_ADDRESS")
    if not by_door and (address or args.name):
        from lockstep.cluster.launch.launcher import attach

        return attach(address or "auto", args.name or DeploymentConfig.name)
    port = DoorConfig.port if args.port is None else convert("port", args.port, Port)
    return _door(args.url or f"http://{host_and_port(args.host or DoorConfig.host, port)}", args)


def host_and_port(host: str, port: int) -> str:
    """An address, in which an IPv6 host needs brackets."""
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def _door(url: str, args: argparse.Namespace) -> ControlClient:
    """A key that was typed counts before the environment's, and an admin key before the other."""
    given = args.admin_key or args.api_key or os.environ.get("LOCKSTEP_ADMIN_KEY")
    return ControlClient(url, api_key_or_default(given), args.ssl_ca_certs)

"""`lockstep serve`."""

import argparse
import logging
import signal
import threading
from collections.abc import Callable
from typing import Any

from lockstep.options.args import ServerArgs
from lockstep.options.flags import add_flags, options_of
from lockstep.protos.errors import ConfigError, LockstepError

logger = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "serve", help="start a cluster", usage="lockstep serve MODEL [options]"
    )
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="the same as --model")
    add_flags(parser, ServerArgs)
    parser.set_defaults(run=serve)


def serve(namespace: argparse.Namespace) -> None:
    from lockstep.server import Server

    options = options_of(namespace, ServerArgs)
    if namespace.model_tag is not None:
        if getattr(namespace, "model", namespace.model_tag) != namespace.model_tag:
            raise ConfigError(f"two models are named: {namespace.model_tag} and {namespace.model}")
        options["model"] = namespace.model_tag
    args = ServerArgs(**options)
    if not (args.model or args.models):
        raise ConfigError(
            "model is required: a name on the Hugging Face hub, or a folder. Put it before any "
            "flag that takes a list"
        )
    follows_tenants = args.tenants is not None and not args.detach
    if follows_tenants:
        signal.signal(signal.SIGHUP, lambda *_: None)  # the file is read again once it has started
    server = Server(**options)
    try:
        if follows_tenants:
            _on_hangup(server.reload_tenants)
        served = args.model or ", ".join(model["name"] for model in server.status()["models"])
        logger.info("Serving %s: HTTP %s, gRPC %s", served, server.http_url, server.grpc_address)
        if not args.detach:
            server.wait()
            logger.info("Stopped on request")
    except KeyboardInterrupt:
        logger.info("Stopping when the running requests finish; interrupt again to stop now")
    finally:
        if not args.detach:
            server.stop()


def _on_hangup(reload: Callable[[], None]) -> None:
    """A thread does the work, since a signal may interrupt one that holds the locks it needs."""

    def run() -> None:
        try:
            reload()
        except LockstepError as error:
            logger.error("The tenants stay as they were: %s", error)

    signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=run, daemon=True).start())

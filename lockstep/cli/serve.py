"""`lockstep serve`."""

import argparse
import logging
from typing import Any

from lockstep.options.args import ServerArgs
from lockstep.options.flags import add_flags, options_of
from lockstep.protos.errors import ConfigError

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
    server = Server(**options)
    try:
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

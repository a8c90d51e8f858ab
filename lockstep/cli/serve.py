"""`lockstep serve`."""

import argparse
import logging
from typing import Any

from lockstep.args import ServerArgs
from lockstep.flags import add_flags, options_of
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
    from lockstep.cluster.supervision.launch import launch
    from lockstep.configure import cluster_config

    options = options_of(namespace, ServerArgs)
    if namespace.model_tag is not None:
        if getattr(namespace, "model", namespace.model_tag) != namespace.model_tag:
            raise ConfigError(f"two models are named: {namespace.model_tag} and {namespace.model}")
        options["model"] = namespace.model_tag
    config = cluster_config(ServerArgs(**options))
    cluster = launch(config)
    try:
        logger.info(
            "Serving %s: HTTP %s, gRPC %s",
            config.model.model,
            cluster.http_url,
            cluster.grpc_address,
        )
        if not config.deployment.detach:
            cluster.wait()
    except KeyboardInterrupt:
        logger.info("Stopping when the running requests finish; interrupt again to stop now")
    finally:
        if not config.deployment.detach:
            cluster.stop()

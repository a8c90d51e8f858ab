"""Each pinned part of the surface, and how to list it."""

from tests.support.surface import arithmetic, cluster, http, options, proto, python

LISTINGS = {
    "python": python.listing,
    "commands": options.commands,
    "config": options.config,
    "environment": options.environment,
    "http": http.listing,
    "proto": lambda: proto.listing() | proto.training_listing(),
    "arithmetic": arithmetic.listing,
    "optional_status": cluster.optional_status,
}
# These take what a running cluster serves at the route of that name.
OF_A_CLUSTER = {"status": cluster.status, "metrics": cluster.served_metrics}

"""What only a running cluster shows: `/status` and `/metrics`."""

import json

from prometheus_client.parser import text_string_to_metric_families

from lockstep.cluster.stats.exposition import Exposition
from tests.support.surface.traits import json_keys


def status(text):
    return json_keys("status", json.loads(text))


def served_metrics(text):
    """With the gauge that a cluster shows only if it has room for adapters."""
    return metrics(text + Exposition("lockstep", "m").adapters(1, [], [], 0).decode())


def metrics(text):
    found = {}
    for family in text_string_to_metric_families(text):
        labels = sorted({name for sample in family.samples for name in sample.labels})
        # One trait for all the labels: another one splits series that users' queries take whole.
        traits = [family.type, f"labels {', '.join(labels)}"]
        if family.type != "gauge":
            pairs = (pair for sample in family.samples for pair in sample.labels.items())
            traits += [f"{name}={value}" for name, value in pairs if name != "model_name"]
        found[family.name + "_total" * (family.type == "counter")] = list(dict.fromkeys(traits))
    return found

"""What only a running cluster shows: `/status` and `/metrics`."""

import json
from dataclasses import asdict
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from lockstep.cluster.stats import catalog
from lockstep.cluster.stats.exposition import Exposition
from lockstep.cluster.supervision.services.doors import DoorService
from lockstep.cluster.supervision.tenants import tenant_rows
from lockstep.cluster.views import AuditView
from lockstep.protos.tenants import Tenant, TenantTable
from tests.support.surface.traits import json_keys


def status(text):
    return json_keys("status", json.loads(text))


def optional_status():
    """What `/status` has only with several doors, with tenants or with audits."""
    door = mock.Mock(role="door0", pid=1, incarnation=1, _node_address="127.0.0.1")
    tenants = TenantTable({b"": Tenant("a", 1.0, 1, 1, 0, ("chat",))})
    parts = {
        "doors": [DoorService.status(door)],
        "tenants": tenant_rows(tenants, None),
        "audits": asdict(AuditView(0, 0, ("a verdict",))),
    }
    return status(json.dumps(parts))


def served_metrics(text):
    """With the series that a cluster shows only with room for adapters, or once it counts them."""
    exposition = Exposition("lockstep", "m")
    found = metrics(text + exposition.adapters(1, [], [], 0).decode())
    by_tenant = {x.key("default"): 1 for x in catalog.COUNTERS if x.label == "tenant"}
    counted = metrics(exposition.totals(by_tenant).decode())
    return found | {name: counted[name] for name in found if name.startswith("lockstep:tenant_")}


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

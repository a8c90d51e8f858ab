"""What only a running cluster shows: `/status` and `/metrics`."""

import json
from dataclasses import asdict
from functools import partial
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from lockstep.cluster.stats import catalog
from lockstep.cluster.stats.exposition import Exposition
from lockstep.cluster.supervision.groups.group import Group
from lockstep.cluster.supervision.models.edition import Edition
from lockstep.cluster.supervision.models.rollout import Rollout
from lockstep.cluster.supervision.models.served import ServedModel
from lockstep.cluster.supervision.services.doors import DoorService
from lockstep.cluster.supervision.tenants import tenant_rows
from lockstep.cluster.views import AuditView
from lockstep.protos.tenants import Tenant, TenantTable
from tests.support.surface.traits import json_keys


def status(text):
    return json_keys("status", json.loads(text))


def optional_status():
    """What `/status` has only with several doors, tenants or audits, or after a failure."""
    door = mock.Mock(role="door0", pid=1, incarnation=1, _node_address="127.0.0.1")
    group = mock.Mock(slot=0, state="failed", epoch=1, places=(), info=None, error="a cause")
    tenants = TenantTable({b"": Tenant("a", 1.0, 1, 1, 0, ("chat",))})
    parts = {
        "doors": [DoorService.status(door)],
        "tenants": tenant_rows(tenants, None),
        "audits": asdict(AuditView(0, 0, ("a verdict",))),
        "groups": [Group.status(group)],
        "models": [model_in_a_second_rollout()],
    }
    return status(json.dumps(parts))


def model_in_a_second_rollout():
    """The first has failed."""
    edition = mock.Mock(view=None, number=2, fingerprint="fp_0")
    edition.config.model.model = edition.bundle.version = "text"
    edition.fleet.replicas = edition.limits.least = edition.limits.most = 1
    edition.describe = partial(Edition.describe, edition)
    model = ServedModel("chat", mock.Mock(view=None), lambda: None)
    model.editions, model.last_error, model._rollout = [edition], "a cause", Rollout(1, 1, 1, 1)
    return model.status()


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

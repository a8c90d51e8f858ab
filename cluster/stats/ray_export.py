"""Our figures again, on Ray's own metrics endpoint.

Every series goes out as a gauge that holds what `/metrics` shows, and `rate()` reads it as it would
a counter. Ray's own counters cannot show a zero, and its histograms guess their sums.
"""

import os
import sys
from collections.abc import Iterable
from time import monotonic
from typing import Any

from prometheus_client.core import Metric

# Ray forgets a gauge that is not set again, so an idle cluster publishes too.
INTERVAL_S = 1.0


def ray_collects_metrics() -> bool:
    """Whether this process is part of a Ray that has a metrics endpoint."""
    ray = sys.modules.get("ray")
    turned_off = os.environ.get("RAY_enable_metrics_collection", "").lower() in ("0", "false")  # noqa: SIM112
    return ray is not None and ray.is_initialized() and not turned_off


class RayExport:
    """`lockstep:x` becomes `ray_lockstep_x`: Ray adds its prefix, and takes no colon."""

    def __init__(self) -> None:
        self._due_s = 0.0
        self._gauges: dict[str, Any] = {}

    def publish(self, families: Iterable[Metric]) -> None:
        """Hand Ray the figures, unless it has just had them. Only then are they read."""
        from ray.util.metrics import Gauge

        if monotonic() < self._due_s:
            return
        self._due_s = monotonic() + INTERVAL_S
        for family in families:
            for sample in family.samples:
                if sample.name not in self._gauges:
                    name = sample.name.replace(":", "_")
                    gauge = Gauge(name, family.documentation, tuple(sample.labels))
                    self._gauges[sample.name] = gauge
                self._gauges[sample.name].set(sample.value, sample.labels)

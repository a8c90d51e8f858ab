"""Totals and gauges in Prometheus's text format, under vLLM's names."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from lockstep.cluster.stats import catalog
from lockstep.protos.config import CacheConfig
from lockstep.protos.stats import Gauges

_FAMILY = re.compile(rb"(# HELP .*\n# TYPE .*\n)((?:[^#].*\n)*)")


def joined(texts: Iterable[bytes]) -> bytes:
    """Several models' texts as one. The format wants each metric once, with all of its series."""
    families: dict[bytes, list[bytes]] = {}
    for text in texts:
        for heading, series in _FAMILY.findall(text):
            families.setdefault(heading, [heading]).append(series)
    return b"".join(part for family in families.values() for part in family)


class Exposition:
    """Renders one model's parts of `/metrics`."""

    def __init__(self, prefix: str, model_name: str) -> None:
        self._prefix = f"{prefix}:"
        self._model_name = model_name

    def totals(self, totals: Mapping[str, int]) -> bytes:
        """Every counter and histogram. Those that have not yet counted show as zero."""
        return generate_latest(_Families(self._totals(totals)))

    def gauges(self, gauges: Gauges, cache: CacheConfig) -> bytes:
        """Every gauge."""
        return generate_latest(_Families([*self._gauges(gauges), self._info(gauges, cache)]))

    def adapters(
        self, max_loras: int, running: Sequence[str], waiting: Sequence[str], unix_s: float
    ) -> bytes:
        """The LoRA adapters in use. Gateways take the series with the latest time as its value."""
        family = self._gauge(
            "lora_requests_info",
            "The adapters of running and of waiting requests.",
            unix_s,
            max_lora=str(max_loras),
            running_lora_adapters=",".join(running),
            waiting_lora_adapters=",".join(waiting),
        )
        return generate_latest(_Families([family]))

    def families(self, totals: Mapping[str, int], gauges: Gauges) -> list[Metric]:
        """Every figure, not yet rendered."""
        return [*self._gauges(gauges), *self._totals(totals)]

    def _totals(self, totals: Mapping[str, int]) -> list[Metric]:
        counters = [self._counter(counter, totals) for counter in catalog.COUNTERS]
        return counters + [self._histogram(histogram, totals) for histogram in catalog.HISTOGRAMS]

    def _counter(self, counter: catalog.Counter, totals: Mapping[str, int]) -> Metric:
        labels = ["model_name"] if counter.label is None else ["model_name", counter.label]
        family = CounterMetricFamily(self._prefix + counter.name, counter.help, labels=labels)
        if counter.label is None:
            family.add_metric([self._model_name], totals.get(counter.name, 0))
        for value in counter.values_in(totals):
            family.add_metric([self._model_name, value], totals.get(counter.key(value), 0))
        return family

    def _histogram(self, histogram: catalog.Histogram, totals: Mapping[str, int]) -> Metric:
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        counts = accumulate(totals.get(histogram.bucket_key(i), 0) for i in range(len(bounds)))
        name = self._prefix + histogram.name
        family = HistogramMetricFamily(name, histogram.help, labels=["model_name"])
        total = totals.get(histogram.sum_key, 0) / catalog.SUM_SCALE
        family.add_metric([self._model_name], list(zip(bounds, counts, strict=True)), total)
        return family

    def _gauges(self, gauges: Gauges) -> Iterator[Metric]:
        waiting = gauges.waiting + gauges.preempted
        yield self._gauge("num_requests_running", "Choices being computed.", gauges.running)
        yield self._gauge("num_requests_waiting", "Choices waiting or preempted.", waiting)
        yield self._gauge("num_requests_swapped", "Choices preempted.", gauges.preempted)
        yield self._gauge("kv_cache_usage_perc", "KV pages in use, 0 to 1.", gauges.kv_usage)
        yield self._gauge("num_groups_serving", "Groups able to serve.", gauges.serving_groups)
        yield self._gauge(
            "router_queued_requests", "Requests with no group.", gauges.queued_requests
        )
        yield self._gauge("router_queued_tokens", "Tokens with no group.", gauges.queued_tokens)
        yield self._gauge("model_held", "1 while parked or changed, so requests wait.", gauges.held)
        editions = GaugeMetricFamily(
            self._prefix + "edition_groups_serving",
            "Groups able to serve, for each deployed edition of the model.",
            labels=["model_name", "edition", "version", "fingerprint"],
        )
        for number, version, fingerprint, groups in gauges.editions:
            editions.add_metric([self._model_name, str(number), version, fingerprint], groups)
        yield editions

    def _info(self, gauges: Gauges, cache: CacheConfig) -> Metric:
        return self._gauge(
            "cache_config_info",
            "The KV cache of all serving groups together.",
            1,
            block_size=str(cache.block_size),
            num_gpu_blocks=str(gauges.num_pages),
            cache_dtype=cache.kv_cache_dtype,
            enable_prefix_caching=str(cache.enable_prefix_caching),
        )

    def _gauge(self, name: str, help: str, value: float, **labels: str) -> Metric:
        family = GaugeMetricFamily(self._prefix + name, help, labels=["model_name", *labels])
        family.add_metric([self._model_name, *labels.values()], value)
        return family


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families

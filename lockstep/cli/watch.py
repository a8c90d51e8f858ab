"""`lockstep status --watch`: rates and latencies, from the differences between scrapes."""

import math
from collections import Counter, deque
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

WINDOW_S = 10.0

_GAUGES = {
    "running": "num_requests_running",
    "waiting": "num_requests_waiting",
    "in_router": "router_queued_requests",
    "kv_cache_usage": "kv_cache_usage_perc",
}
_RATES = {
    "prompt_tokens": "prompt_tokens_total",
    "generated_tokens": "generation_tokens_total",
    "finished": "request_success_total",
    "refused": "request_refused_total",
    "preempted": "num_preemptions_total",
}
_LATENCIES = {
    "queue": "request_queue_time_seconds",
    "first_token": "time_to_first_token_seconds",
    "between_tokens": "inter_token_latency_seconds",
    "whole_request": "e2e_request_latency_seconds",
}
_PERCENTILES = (50, 90, 99)


class _Scrape(NamedTuple):
    at_s: float
    totals: Counter[tuple[str, float | None]]  # by name and bucket, summed over other labels


class Window:
    """The scrapes of the last few seconds."""

    def __init__(self) -> None:
        self._scrapes: deque[_Scrape] = deque()

    def add(self, text: str, now_s: float) -> dict[str, Any]:
        """The figures as of this scrape. The first has no rates yet."""
        gauges, totals = _parse(text)
        scrapes = self._scrapes
        if scrapes and scrapes[-1].totals - totals:  # a counter fell, so this is another cluster
            scrapes.clear()
        scrapes.append(_Scrape(now_s, totals))
        while len(scrapes) > 2 and now_s - scrapes[0].at_s > WINDOW_S:
            scrapes.popleft()
        span_s, rise = now_s - scrapes[0].at_s, totals - scrapes[0].totals
        return {
            **{key: gauges[name] for key, name in _GAUGES.items()},
            "window_s": span_s,
            "per_second": {key: rise[n, None] / span_s for key, n in _RATES.items() if span_s},
            "latency_s": {
                key: latency for key, n in _LATENCIES.items() if (latency := _latency(rise, n))
            },
        }


def figures_table(figures: dict[str, Any]) -> str:
    """What `Window.add` gives, for people."""
    lines = [
        f"Now: {figures['running']:.0f} running, {figures['waiting']:.0f} waiting "
        f"({figures['in_router']:.0f} in the router), KV cache {figures['kv_cache_usage']:.1%}"
    ]
    if rates := figures["per_second"]:
        shown = ", ".join(f"{rate:.1f} {key.replace('_', ' ')}" for key, rate in rates.items())
        lines.append(f"Per second, over {figures['window_s']:.0f} s: {shown}")
    if latencies := figures["latency_s"]:
        columns = ["mean", *(f"p{percentile}" for percentile in _PERCENTILES)]
        lines += ["", f"{'LATENCY':<15}" + "".join(f"{name.upper():>12}" for name in columns)]
        for key, latency in latencies.items():
            cells = [_duration(latency["mean"]), *(_bound(latency[c]) for c in columns[1:])]
            lines.append(f"{key.replace('_', ' '):<15}" + "".join(f"{c:>12}" for c in cells))
    return "\n".join(lines)


def _parse(text: str) -> tuple[dict[str, float], Counter[Any]]:
    gauges: dict[str, float] = dict.fromkeys(_GAUGES.values(), 0.0)
    totals: Counter[Any] = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name = sample.name.partition(":")[2]  # whatever `--metrics-prefix` is
            if family.type == "gauge":  # the sum over the models, but the fullest one's cache
                join = max if name == _GAUGES["kv_cache_usage"] else sum
                gauges[name] = join((gauges.get(name, 0.0), sample.value))
            else:
                bound = sample.labels.get("le")
                totals[name, bound and float(bound)] += sample.value  # type: ignore[assignment]
    return gauges, totals


def _latency(rise: Counter[Any], name: str) -> dict[str, float | None]:
    """The mean, and the bucket bound that each percentile is within; None past the last."""
    if not (count := rise[f"{name}_count", None]):
        return {}
    buckets = sorted(
        (bound, n) for (series, bound), n in rise.items() if series == f"{name}_bucket"
    )
    latency: dict[str, float | None] = {"mean": rise[f"{name}_sum", None] / count}
    for percentile in _PERCENTILES:
        bound = next(bound for bound, within in buckets if 100 * within >= percentile * count)
        latency[f"p{percentile}"] = bound if math.isfinite(bound) else None
    return latency


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.4g} s"


def _bound(seconds: float | None) -> str:
    return "off scale" if seconds is None else f"<= {_duration(seconds)}"

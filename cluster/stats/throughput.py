"""The periodic log line."""

from lockstep.cluster.stats import catalog
from lockstep.protos.stats import StatsReport

LOG_INTERVAL_S = 5.0
_JITTER_S = 0.05  # a report this early still ends the interval


class ThroughputLog:
    """Rates between two of a router's reports, timed by that router's clock.

    So a line is exact however late the reports arrive, and whichever are lost between.
    """

    def __init__(self) -> None:
        self._start: StatsReport | None = None
        self._latest: StatsReport | None = None
        self._shown_busy = False

    def add(self, report: StatsReport) -> str | None:
        """The line that this report makes due, if any."""
        latest, start = self._latest, self._start
        if latest is not None and _order(report) <= _order(latest):
            return None
        self._latest = report
        if start is None or start.router.incarnation != report.router.incarnation:
            self._start = report
        elif report.at_s - start.at_s >= LOG_INTERVAL_S - _JITTER_S:
            return self.flush()
        return None

    def flush(self) -> str | None:
        """The line for the interval so far, unless it would say nothing new."""
        start, end = self._start, self._latest
        if start is None or end is None or start is end:
            return None
        self._start = end
        prompt, generation = (
            (end.router.values.get(name, 0) - start.router.values.get(name, 0))
            / (end.at_s - start.at_s)
            for name in (catalog.PROMPT_TOKENS.name, catalog.GENERATION_TOKENS.name)
        )
        gauges = end.gauges
        busy = bool(gauges.running or gauges.waiting or gauges.preempted)
        if not (prompt or generation or busy or self._shown_busy):
            return None
        self._shown_busy = busy
        gpu, cpu = (gauges.kv_usage, 0.0) if gauges.on_gpu else (0.0, gauges.kv_usage)
        return (
            f"Avg prompt throughput: {prompt:.1f} tokens/s, "
            f"Avg generation throughput: {generation:.1f} tokens/s, "
            f"Running: {gauges.running} reqs, Swapped: {gauges.preempted} reqs, "
            f"Pending: {gauges.waiting} reqs, "
            f"GPU KV cache usage: {gpu:.1%}, CPU KV cache usage: {cpu:.1%}"
        )


def _order(report: StatsReport) -> tuple[int, float]:
    return report.router.incarnation, report.at_s

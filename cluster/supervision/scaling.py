"""How many groups there should be."""

from dataclasses import dataclass

from lockstep.cluster.views import RouterView
from lockstep.protos.config import DeploymentConfig
from lockstep.protos.errors import ConfigError

MAX_REPLICAS = 256

GROW_AFTER_S = 5.0
SHRINK_AFTER_S = 60.0
HIGH_KV_USAGE = 0.9
# A group goes only if the rest would be this full at most, well clear of growing again.
LOW_USAGE = 0.5


@dataclass(frozen=True)
class ReplicaRange:
    """What `scale` accepts, and whether load moves the count within it.

    A model whose `least` is 0 is parked when idle. The autoscaler itself leaves it one group.
    """

    start: int
    least: int
    most: int
    automatic: bool

    @classmethod
    def of(cls, config: DeploymentConfig) -> "ReplicaRange":
        least, most = config.min_replicas, config.max_replicas
        for field in ("replicas", "min_replicas", "max_replicas"):
            count = getattr(config, field)
            lowest = 0 if least == 0 and field != "max_replicas" else 1
            if count is not None and not lowest <= count <= MAX_REPLICAS:
                raise ConfigError(f"{field} must be from {lowest} to {MAX_REPLICAS}, not {count}")
        if least is None and most is None:
            return cls(config.replicas, 1, MAX_REPLICAS, automatic=False)
        least = min(config.replicas, most or MAX_REPLICAS) if least is None else least
        most = most or max(config.replicas, least, 1)
        if least > most:
            raise ConfigError(f"min_replicas ({least}) is more than max_replicas ({most})")
        return cls(min(max(config.replicas, least), most), least, most, automatic=True)


class Autoscaler:
    """Adds a group under lasting queue or KV pressure, and removes one after a long lull."""

    def __init__(self, limits: ReplicaRange) -> None:
        self._limits = limits
        self._trend = (0, 0)  # the change that the load asks for, and from what count
        self._since_s = 0.0

    def decide(self, now_s: float, view: RouterView, replicas: int) -> int:
        """The count to have now. Call it about once a second."""
        change = self._change(view, replicas) if self._limits.automatic else 0
        if (change, replicas) != self._trend:
            self._trend, self._since_s = (change, replicas), now_s
        if now_s - self._since_s < (GROW_AFTER_S if change > 0 else SHRINK_AFTER_S):
            return replicas
        return min(max(replicas + change, self._limits.least, 1), self._limits.most)

    @staticmethod
    def _change(view: RouterView, replicas: int) -> int:
        serving = [g for g in view.groups if g.serving and not g.draining and g.role == "decode"]
        waiting = view.queued_requests + sum(g.load.waiting + g.load.preempted for g in serving)
        if waiting or view.kv_usage >= HIGH_KV_USAGE:
            # While a group starts or is rebuilt, its share of the pressure is already answered.
            return 1 if len(serving) >= replicas else 0
        working = [group for group in serving if not group.at_fault] or serving
        load = max(view.kv_usage, view.seat_usage) * len(working)
        return -1 if serving and load <= LOW_USAGE * (replicas - 1) else 0

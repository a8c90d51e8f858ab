"""What ranks ask of Ray, and whether Ray can give it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import yaml

from lockstep.protos.config import GroupConfig

# A bundle cannot be empty. This much lets CPU ranks outnumber cores.
TOKEN_CPU = 0.01


@dataclass(frozen=True)
class RankDemand:
    """What one rank asks of Ray: the contents of its bundle."""

    resource: str
    amount: float
    shared_ray: bool = True  # A local Ray never has more than its one node.

    @classmethod
    def of(cls, config: GroupConfig, shared_ray: bool) -> "RankDemand":
        if config.device.device == "cuda":
            return cls("GPU", 1, shared_ray)
        # On a Ray that others use too, a stated thread count is a claim on that many CPUs.
        threads = config.device.num_threads
        return cls("CPU", threads if shared_ray and threads else TOKEN_CPU, shared_ray)

    def seats_by_node(self) -> list[int]:
        """How many ranks each living node could hold, were it empty."""
        amounts = (node["Resources"].get(self.resource, 0) for node in _living_nodes())
        return [int(amount / self.amount + 1e-6) for amount in amounts]

    def free(self) -> float:
        """How much of the resource nothing holds."""
        return float(ray.available_resources().get(self.resource, 0))

    def describe(self, ranks: int) -> str:
        """Both numbers: what `ranks` ranks need, and what Ray has."""
        total = ray.cluster_resources().get(self.resource, 0)
        free, seats = self.free(), sum(self.seats_by_node())
        fragmented = seats < ranks and ranks * self.amount <= total
        return (
            f"{ranks} rank(s) need {ranks * self.amount:g} {self.resource}(s), {self.amount:g} "
            f"each, and Ray has {total:g}, of which {free:g} are free"
        ) + (f"; only {seats} of them fit its nodes" if fragmented else "")

    def can_grow(self) -> bool:
        """Whether Ray's autoscaler may add nodes. `ray up` leaves its limits in a file."""
        if not self.shared_ray:
            return False
        try:
            config = yaml.safe_load((Path.home() / "ray_bootstrap_config.yaml").read_text())
            return bool(config["max_workers"] + 1 > len(_living_nodes()))
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            return False


def _living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]

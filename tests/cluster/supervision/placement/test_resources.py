import ray

from lockstep.cluster.supervision.placement.resources import RankDemand
from lockstep.protos.config import DeviceConfig, GroupConfig


def test_a_local_ray_waits_for_no_node_even_on_the_head_of_a_ray_up(tmp_path, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 4\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True}])
    for device in ("cpu", "cuda"):
        config = GroupConfig(device=DeviceConfig(device))
        assert [RankDemand.of(config, shared).can_grow() for shared in (True, False)] == [
            True,
            False,
        ]

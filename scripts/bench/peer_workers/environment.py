"""What the benchmark scripts need to run another engine fairly."""

import os


def vllm_environment() -> dict[str, str]:
    """vLLM's CPU build on the cores that we use, on loopback, with its usage reports off."""
    return {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        **os.environ,
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }

"""What this machine's memory and arithmetic units allow, to hold a measured speed against."""

from dataclasses import dataclass
from pathlib import Path

from lockstep.kernels.cpu import _native
from lockstep.kernels.cpu.isa import supported_isas

MIN_BUFFER_BYTES = 1 << 30
MAX_BUFFER_BYTES = 4 << 30


@dataclass(frozen=True)
class HardwareLimits:
    """The best rates seen, on the widest vectors that the CPU has."""

    read_bytes_per_s: float
    fma_flops_per_s: float  # in f32, counting an FMA as two


def _largest_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().rstrip("K")) << 10 for size in sizes), default=0)


def measure_limits(num_threads: int) -> HardwareLimits:
    """Takes a second or two, and 1 to 4 GiB: eight times the largest cache."""
    device = _native.Device(num_threads, supported_isas()[0])
    buffer_bytes = min(max(8 * _largest_cache_bytes(), MIN_BUFFER_BYTES), MAX_BUFFER_BYTES)
    return HardwareLimits(
        device.measure_read_bytes_per_s(buffer_bytes), device.measure_fma_flops_per_s()
    )

#include "runtime/machine/device.h"

#include <sys/auxv.h>

#include <algorithm>
#include <cstring>

#include "runtime/machine/check.h"

namespace lockstep {

namespace isas {
extern const Isa avx512, avx2, neon_dotprod, neon, portable;
}

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> found;
#ifdef LOCKSTEP_HAS_avx512
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vnni");
  if (avx512) found.push_back(&isas::avx512);
#endif
#ifdef LOCKSTEP_HAS_avx2
  // No CPU has AVX2 and FMA without F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&isas::avx2);
#endif
#ifdef LOCKSTEP_HAS_neon_dotprod
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&isas::neon_dotprod);
#endif
#ifdef LOCKSTEP_HAS_neon
  found.push_back(&isas::neon);
#endif
  found.push_back(&isas::portable);
  return found;
}

namespace {

template <class Body>
double seconds_for(Device& device, Index tasks, const Body& body) {
  const Clock::time_point start = Clock::now();
  device.pool.run(tasks, body);
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

double measure_read_bytes_per_s(Device& device, Index buffer_bytes) {
  // A multiple of 64 * 12, and not of a large power of two: streams then miss each other's sets.
  constexpr Index kTaskBytes = 64 * 12 * 5001;
  require_within("buffer_bytes", buffer_bytes, kTaskBytes, Index(1) << 40);
  const std::lock_guard lock(device.busy);
  const Index tasks = buffer_bytes / kTaskBytes;
  const Mapping buffer(buffer_bytes, Mapping::kDense);
  // Untouched pages would all be the one zero page, which stays in the cache.
  device.pool.run(tasks, [&](Index task, Index) {
    std::memset(buffer.data() + task * kTaskBytes, int(task % 255 + 1), kTaskBytes);
  });
  double best = 0;
  for (int round = 0; round < 4; ++round) {
    for (const Index streams : {1, 2, 3, 4, 6}) {
      const double seconds = seconds_for(device, tasks, [&](Index task, Index) {
        device.isa.read_probe(buffer.data() + task * kTaskBytes, kTaskBytes, streams);
      });
      best = std::max(best, double(tasks * kTaskBytes) / seconds);
    }
  }
  return best;
}

double measure_fma_flops_per_s(Device& device) {
  const std::lock_guard lock(device.busy);
  double best = 0;
  for (int round = 0; round < 10; ++round) {
    std::atomic<Index> flops = 0;
    const double seconds = seconds_for(device, 100 * device.pool.size(), [&](Index, Index) {
      float sink = 0;
      flops += Index(device.isa.fma_probe(100'000, &sink));
    });
    best = std::max(best, double(flops) / seconds);
  }
  return best;
}

}  // namespace lockstep

// Loops that do nothing but read memory or multiply, to find the most that a core can do.
#pragma once

float read_probe(const char* data, Index bytes, Index streams) {
  constexpr Index kVectors = kCacheLine / sizeof(Vec);
  const Index length = bytes / streams;
  Bits seen[kVectors] = {};
  for (Index at = 0; at < length; at += kCacheLine) {
    for (const char* line = data + at; line < data + bytes; line += length) {
      fetch(line + 512);
      UNROLL for (Index i = 0; i < kVectors; ++i) seen[i] |= read<Bits>(line + i * sizeof(Vec));
    }
  }
  for (Index i = 1; i < kVectors; ++i) seen[0] |= seen[i];
  return float(lane_sum(seen[0]));
}

double fma_probe(Index rounds, float* sink) {
  constexpr int kChains = kRegisters * 3 / 4;
  const Vec factor = splat(0.5f + *sink * 1e-9f), term = splat(1);
  Vec chains[kChains];
  UNROLL for (int i = 0; i < kChains; ++i) chains[i] = splat(float(i) + *sink);
  for (Index round = 0; round < rounds; ++round) {
    UNROLL for (int i = 0; i < kChains; ++i) chains[i] = fma(chains[i], factor, term);
  }
  UNROLL for (int i = 1; i < kChains; ++i) chains[0] += chains[i];
  *sink = lane_sum(chains[0]);
  return 2.0 * kLanes * kChains * double(rounds);
}

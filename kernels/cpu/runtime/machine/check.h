// Refusals at the boundary. Python sees them as ValueError.
#pragma once

#include <sstream>
#include <stdexcept>

#include "compute/isa.h"

namespace lockstep {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, Parts... parts) {
  if (!condition) refuse(parts...);
}

inline void require_within(const char* name, Index value, Index low, Index high) {
  require(low <= value && value <= high, name, " must be from ", low, " to ", high, ", not ",
          value);
}

inline void require_size(const char* name, Index size, Index expected) {
  require(size == expected, name, " must be ", expected, ", not ", size);
}

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace lockstep

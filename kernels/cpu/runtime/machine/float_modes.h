// The modes of the floating-point unit, which belong to a thread and which any library may change.
#pragma once

#include <cfenv>

namespace lockstep {

// While this lives, its thread rounds to nearest, keeps subnormals and traps nothing.
class StandardFloatModes {
 public:
  StandardFloatModes() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  StandardFloatModes(const StandardFloatModes&) = delete;
  ~StandardFloatModes() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

}  // namespace lockstep

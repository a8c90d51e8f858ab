// From NumPy arrays to checked views.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "runtime/machine/check.h"
#include "runtime/machine/float_modes.h"
#include "runtime/program.h"

namespace nb = nanobind;

namespace lockstep {

// Releases the GIL. An interpreter that is exiting ends a daemon thread that asks for it back, by
// an unwinding that would abort the process from within a destructor. Such a thread waits instead.
// All arithmetic runs under one of these, so it also sets the caller's floating-point modes aside.
class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;

  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
  const StandardFloatModes modes_;
};

using WithoutGil = nb::call_guard<Unlocked>;

template <class T, int kAxes = 1>
using Dense = nb::ndarray<const T, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;
using Strided = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using Array = nb::handle;
using ByteArray = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// A view of all of an object's memory, which keeps the object alive.
template <class Owner>
auto bytes_of(Owner& owner) {
  const Mapping& memory = owner.memory();
  return nb::ndarray<nb::numpy, std::uint8_t>(memory.data(), {std::size_t(memory.size())},
                                              nb::find(owner));
}

// Within a tuple that may be None, nanobind lets None pass for an array, which then has no shape.
template <class Array>
auto* data_of(const Array& array, const char* name = "an array") {
  require(array.is_valid(), name, " is None");
  require(array.size() == 0 || std::uintptr_t(array.data()) % sizeof *array.data() == 0, name,
          " is not aligned");
  return array.data();
}

template <class Array>
auto span_of(const Array& dense) {
  return std::span(data_of(dense), dense.size());
}

// A matrix, and a hold on its memory. Holding the Python object would not do: a memoryview, for
// one, can let go of what it shows.
struct OwnedMatrix : Matrix {
  // Never converted: a kernel must write to the caller's memory, not to a copy.
  OwnedMatrix(nb::handle object, const char* name) : Matrix{} {
    require(nb::try_cast(object, array, false), name, " must be a writable f32 matrix on the host");
    data = data_of(array, name), rows = array.shape(0), cols = array.shape(1);
    if (rows == 0 || cols == 0) return;
    stride = rows == 1 ? cols : array.stride(0);
    require((cols == 1 || array.stride(1) == 1) && stride >= cols, name,
            " must have contiguous rows that do not overlap");
  }

  nb::ndarray<float, nb::ndim<2>, nb::device::cpu> array;
};

inline Source source_of(const Strided& array, Format format) {
  require(format <= Format::kF16 && array.itemsize() == (format == Format::kF32 ? 4 : 2),
          "a weight must be f32, bf16 or f16");
  return {array.data(),          format,          Index(array.shape(0)),
          Index(array.shape(1)), array.stride(0), array.stride(1)};
}

// A norm and the arrays that it points into.
struct OwnedNorm {
  Dense<float> weight;
  std::optional<Dense<float>> bias;
  float eps;
  bool centered;
};

// A program and the Python objects that it points into.
struct Recording {
  Program program;
  std::vector<nb::object> kept;
  std::vector<OwnedMatrix> matrices;
  std::vector<Dense<float>> vectors;

  template <class T>
  T& keep(T& bound) {
    kept.push_back(nb::find(bound));
    return bound;
  }

  Matrix matrix(nb::handle array, const char* name) { return matrices.emplace_back(array, name); }

  std::optional<Matrix> matrix_if_any(nb::handle array, const char* name) {
    return array.is_none() ? std::nullopt : std::optional(matrix(array, name));
  }

  NormArgs norm(const OwnedNorm* norm) {
    if (!norm) return {};
    keep(*norm);
    const auto bias = norm->bias ? std::optional(span_of(*norm->bias)) : std::nullopt;
    return {span_of(norm->weight), bias, norm->eps, norm->centered};
  }

  Rows rows(const Step& step, bool logits) { return {&keep(step), logits}; }
};

void bind_extensions(nb::module_& m, nb::class_<Recording>& program);
void bind_spans(nb::module_& m, nb::class_<Recording>& program);

}  // namespace lockstep

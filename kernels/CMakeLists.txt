cmake_minimum_required(VERSION 3.18)
project(lockstep_kernels LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Lockstep's CPU kernels build on Linux only")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

option(LOCKSTEP_PYTHON_MODULE "Build the Python module, and not only the library under it" ON)
set(LOCKSTEP_ISAS "" CACHE STRING "The instruction sets to build beside portable. Empty is all.")
set(LOCKSTEP_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# A multiply and an add are fused only where the source says so, and nothing is regrouped, whatever
# CXXFLAGS holds. Otherwise two instruction sets, or a loop's body and its tail, could differ.
set(strict_math -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra)
set(runtime_level -O2 -ftree-vectorize)
set(isa_level -O3)

if(LOCKSTEP_SANITIZE)
  add_compile_options(-fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all -g1
    -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${LOCKSTEP_SANITIZE})
  # Unrolled, the instrumented tiles would be very slow to compile.
  set(runtime_level -Og)
  set(isa_level -Og)
  set(module_options NOSTRIP)
endif()

add_library(runtime STATIC
  cpu/runtime/exchange.cpp
  cpu/runtime/machine/device.cpp
  cpu/runtime/machine/memory.cpp
  cpu/runtime/machine/pool.cpp
  cpu/runtime/mixers/attention.cpp
  cpu/runtime/mixers/recurrence.cpp
  cpu/runtime/mixers/spans.cpp
  cpu/runtime/mixers/split_attention.cpp
  cpu/runtime/products/adapters.cpp
  cpu/runtime/products/experts.cpp
  cpu/runtime/products/linear.cpp
  cpu/runtime/products/weight.cpp
  cpu/runtime/program.cpp
  cpu/runtime/sampling.cpp
  cpu/runtime/step.cpp
)
target_include_directories(runtime PUBLIC cpu)
target_compile_options(runtime PRIVATE ${runtime_level} ${strict_math})
target_link_libraries(runtime PUBLIC Threads::Threads)

# Compiles the kernels for one instruction set, with the given flags.
function(add_isa name)
  if(LOCKSTEP_ISAS AND NOT name IN_LIST LOCKSTEP_ISAS AND NOT name STREQUAL "portable")
    return()
  endif()
  add_library(${name} OBJECT cpu/compute/isa.cpp)
  target_include_directories(${name} PRIVATE cpu)
  target_compile_definitions(${name} PRIVATE LOCKSTEP_ISA=${name} LOCKSTEP_ISA_${name})
  target_compile_options(${name} PRIVATE ${isa_level} -fno-exceptions ${strict_math} ${ARGN})
  target_sources(runtime PRIVATE $<TARGET_OBJECTS:${name}>)
  target_compile_definitions(runtime PRIVATE LOCKSTEP_HAS_${name})
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 header.
  if(TARGET avx512 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(avx512 PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # On Arm, GCC moves a tile's loads so far ahead that its sums no longer fit in the registers.
  set(keep_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_isa(neon ${keep_order})
  add_isa(neon_dotprod ${keep_order} -march=armv8.2-a+dotprod)
endif()

if(NOT LOCKSTEP_PYTHON_MODULE)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_STATIC ${module_options}
  cpu/bindings/module.cpp cpu/bindings/extensions.cpp cpu/bindings/spans.cpp)
target_link_libraries(_native PRIVATE runtime)
install(TARGETS _native LIBRARY DESTINATION lockstep/kernels/cpu)

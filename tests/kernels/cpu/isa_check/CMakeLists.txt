# The builds of scripts/check/isas.
cmake_minimum_required(VERSION 3.18)
project(isa_check LANGUAGES CXX)
option(EMULATE_AVX512 "Run the AVX-512 kernels on AVX2, through SIMDe" OFF)

set(CMAKE_CXX_STANDARD 20)
add_subdirectory(../../../../kernels kernels)

if(CMAKE_CROSSCOMPILING)
  add_executable(kernel_server kernel_server.cpp)
  target_compile_options(kernel_server PRIVATE -O1)
  target_link_libraries(kernel_server PRIVATE runtime -static)
endif()

if(EMULATE_AVX512)
  get_target_property(options avx512 COMPILE_OPTIONS)
  list(FILTER options EXCLUDE REGEX "^-mavx512")
  set_target_properties(avx512 PROPERTIES COMPILE_OPTIONS "${options}")
  # Unrolled, the emulated tiles take minutes to compile.
  target_compile_options(avx512 PRIVATE
    -Og -mavx2 -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/emulate_avx512.h)
  target_compile_options(runtime PRIVATE "-D__builtin_cpu_supports(feature)=true")
endif()

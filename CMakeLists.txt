# One plain shared library for each instruction set. If this build fails, pyproject.toml installs without them.
cmake_minimum_required(VERSION 3.18)
project(swinkit LANGUAGES CXX)
include(CheckCXXSourceCompiles)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The CPU kernel uses the vector extensions of GCC and Clang.")
endif()

option(SWINKIT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(SWINKIT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

function(add_kernel name)
  add_library(${name} MODULE csrc/kernel.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "kernel_" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=fast -fno-math-errno -fno-exceptions -Wall ${ARGN})
  # GCC would otherwise put the chains that csrc/simd.h interleaves back in sequence.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  install(TARGETS ${name} DESTINATION swinkit/ops/cpu)
endfunction()

add_kernel(portable)

check_cxx_source_compiles("#ifndef __x86_64__\n#error\n#endif\nint main() {}" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  add_kernel(avx2 -mavx2 -mfma -mtune=haswell)
  add_kernel(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mtune=skylake-avx512)
endif()

cmake_minimum_required(VERSION 3.18...3.31)
project(simbridge LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS cuda_kernels/csrc/cpu/*.cpp)

# One module for each instruction set; cuda_kernels/backends/cpu.py picks among them at run time.
function(add_kernels instruction_set)
  set(name _${instruction_set})
  nanobind_add_module(${name} NOMINSIZE ${sources})
  target_compile_definitions(${name} PRIVATE SB_MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE -O3 -fno-math-errno -fno-trapping-math -Wall -Wextra ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION cuda_kernels)
endfunction()

add_kernels(baseline)  # SSE2 on x86-64, NEON on 64-bit Arm
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma -mbmi)
  add_kernels(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mbmi)
endif()

# Adds the CUDA back end to _fused_optim and sets cuda_targets, which stays empty without it.
include(${CMAKE_CURRENT_LIST_DIR}/cuda_targets.cmake)

set(cuda_targets "")
if(NOT FUSED_OPTIM_NVCC)
  return()
endif()

set(CMAKE_CUDA_COMPILER ${FUSED_OPTIM_NVCC})
# With a launcher, as in CXX="ccache g++", the compiler is in ARG1 and nvcc keeps its default.
if(NOT DEFINED ENV{CUDAHOSTCXX} AND NOT DEFINED ENV{NVCC_CCBIN} AND NOT CMAKE_CXX_COMPILER_ARG1)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER} CACHE FILEPATH "")
endif()
choose_cuda_architectures(${FUSED_OPTIM_NVCC} CMAKE_CUDA_ARCHITECTURES)
enable_language(CUDA)

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
add_library(cuda_kernels OBJECT ${cuda_sources})
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
# Clang warns of the host code that nvcc generates.
set(host_warnings $<IF:$<CXX_COMPILER_ID:GNU>,-Wall$<COMMA>-Wextra,-w>)
target_compile_options(cuda_kernels PRIVATE --fmad=false --threads=0 -Xcompiler=${host_warnings})
# CUDA 12.8 has this option too, but there it would shut out drivers older than 12.4.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13.0)
  target_compile_options(cuda_kernels PRIVATE --compress-mode=size)
endif()

# A static runtime, with its symbols hidden, cannot clash with the one that torch brings.
set_target_properties(_fused_optim PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_link_libraries(_fused_optim PRIVATE cuda_kernels)
target_link_options(_fused_optim PRIVATE LINKER:--exclude-libs,ALL)

list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "(.+)-real" "sm_\\1" OUTPUT_VARIABLE cuda_targets)
list(TRANSFORM cuda_targets REPLACE "(.+)-virtual" "compute_\\1")
list(JOIN cuda_targets " " cuda_targets)

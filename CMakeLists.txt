cmake_minimum_required(VERSION 3.25)
project(fused_optim LANGUAGES CXX)

set(FUSED_OPTIM_NVCC "" CACHE FILEPATH "The CUDA compiler; without one, CUDA is left out")
option(FUSED_OPTIM_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FUSED_OPTIM_WERROR})

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
include(cmake/rules.cmake)
# Without contraction, results do not depend on the instruction set. The other two flags let
# square roots and selections vectorise, and change no result.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>")
# Clang would carry a block's first element into the loop over it, and then leave that loop scalar.
add_compile_options(
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-mllvm -enable-load-in-loop-pre=false>")

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
if(NOT cpu_sources)  # the tests put the CUDA source in their place
  file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
endif()

# The module is top-level, so that it is still found when a clone shadows the installed package.
pybind11_add_module(_fused_optim NO_EXTRAS ${cpu_sources} ${binding_sources})
# As one unit, pybind11 is parsed once and the checks of each tensor are inlined.
set_target_properties(_fused_optim PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${binding_sources} PROPERTIES UNITY_GROUP bindings)
target_compile_options(_fused_optim PRIVATE -fno-plt)
target_link_libraries(_fused_optim PRIVATE gomp)

include(cmake/cuda.cmake)

target_compile_definitions(_fused_optim PRIVATE
  FUSED_CUDA_TARGETS="${cuda_targets}"
  FUSED_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

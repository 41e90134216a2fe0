# The project's own build, with csrc/cuda compiled for the host.
cmake_minimum_required(VERSION 3.25)
project(stand_in LANGUAGES CXX)

set(TORCH_DIR "" CACHE PATH "A CUDA build of torch. Without one, csrc/cuda serves CPU tensors")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../../)

# Each .cu file is compiled through a .cpp file that includes it.
file(GLOB cuda_sources RELATIVE ${root}csrc CONFIGURE_DEPENDS ${root}csrc/cuda/*.cu)
set(cpu_sources ${PROJECT_SOURCE_DIR}/shim/fibers.cpp)
foreach(source IN LISTS cuda_sources)
  file(CONFIGURE OUTPUT ${source}.cpp CONTENT "#include \"${source}\"\n")
  list(APPEND cpu_sources ${PROJECT_BINARY_DIR}/${source}.cpp)
endforeach()

if(TORCH_DIR)
  file(GLOB cpu_back_end CONFIGURE_DEPENDS ${root}csrc/cpu/*.cpp)
  list(FILTER cpu_back_end EXCLUDE REGEX "/avx[0-9]+\\.cpp$")
  file(GLOB without_avx without_avx*.cpp)
  list(APPEND cpu_sources ${cpu_back_end} ${without_avx} ${PROJECT_SOURCE_DIR}/shim/on_device.cpp)
else()
  list(APPEND cpu_sources ${PROJECT_SOURCE_DIR}/shim/as_cpu_back_end.cpp)
endif()

add_subdirectory(${root} fused_optim)
target_include_directories(_fused_optim PRIVATE shim .)
# The checked longjmp refuses a jump to another stack.
target_compile_options(_fused_optim PRIVATE -U_FORTIFY_SOURCE)
if(NOT TORCH_DIR)
  return()
endif()

get_target_property(definitions _fused_optim COMPILE_DEFINITIONS)
list(TRANSFORM definitions REPLACE "^FUSED_CUDA_TARGETS=.*" "FUSED_CUDA_TARGETS=\"sm_80\"")
set_target_properties(_fused_optim PROPERTIES COMPILE_DEFINITIONS "${definitions}")
target_link_libraries(_fused_optim PRIVATE runtime)

# Torch brings the runtime's headers. Those that they include come with nvcc or nvidia-cuda-crt.
set(header_folders ${TORCH_DIR}/../nvidia/cu13/include $ENV{CUDA_HOME}/include /usr/local/cuda/include)
find_path(runtime_headers cuda_runtime_api.h HINTS ${header_folders} REQUIRED)
find_path(crt_headers crt/host_defines.h HINTS ${header_folders} REQUIRED)

# Preloaded, it answers torch's calls of the runtime. Torch looks for the driver under this name.
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
add_library(runtime SHARED ${runtime_sources})
set_target_properties(runtime PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD ON)

add_library(stand_in_router SHARED router/route.cpp)
target_include_directories(stand_in_router SYSTEM PRIVATE ${TORCH_DIR}/include)
target_link_directories(stand_in_router PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(stand_in_router PRIVATE runtime torch_cpu c10 c10_cuda)

foreach(library IN ITEMS runtime stand_in_router)
  target_include_directories(${library} PRIVATE .)
  target_include_directories(${library} SYSTEM PRIVATE ${runtime_headers} ${crt_headers})
  target_compile_options(${library} PRIVATE -Wall -Wextra)
endforeach()

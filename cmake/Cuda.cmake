# Decides whether to build the CUDA back end, and for which GPUs. Sets EMBEDSHARD_WITH_CUDA.
set(EMBEDSHARD_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set(CMAKE_CUDA_ARCHITECTURES host CACHE STRING "host, release, or a list such as 80-real;90")

# Sets `result` to the compute capabilities of this host's GPUs, such as 80;90.
function(embedshard_host_gpus result)
  set(capabilities "")
  find_program(nvidia_smi nvidia-smi NO_CACHE)
  if(nvidia_smi)
    execute_process(COMMAND ${nvidia_smi} --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE output RESULT_VARIABLE failed ERROR_QUIET)
    if(NOT failed)
      string(REPLACE "." "" output "${output}")
      string(REGEX MATCHALL "[0-9]+" capabilities "${output}")
      list(REMOVE_DUPLICATES capabilities)
    endif()
  endif()
  set(${result} "${capabilities}" PARENT_SCOPE)
endfunction()

# Sets `result` to machine code for each of `gpus`, or to PTX for one that is newer than nvcc.
function(embedshard_architectures_for gpus result)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  set(architectures "")
  foreach(gpu IN LISTS gpus)
    if(gpu LESS 75)
      message(FATAL_ERROR "This host has a GPU of architecture ${gpu}; embedshard needs 75 or "
        "later. Pass CUDA=OFF to make, or name the ARCHITECTURES of other GPUs.")
    elseif(gpu GREATER 90 AND NOT known MATCHES "sm_${gpu}\n")
      list(APPEND architectures 90-virtual)
    else()
      list(APPEND architectures ${gpu}-real)
    endif()
  endforeach()
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()

set(EMBEDSHARD_WITH_CUDA OFF)
string(TOUPPER "${EMBEDSHARD_CUDA}" cuda_mode)
if(NOT cuda_mode MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "EMBEDSHARD_CUDA is '${EMBEDSHARD_CUDA}'; want AUTO, ON or OFF.")
elseif(cuda_mode STREQUAL "OFF")
  message(STATUS "embedshard: building for the CPU alone, as EMBEDSHARD_CUDA is OFF")
  return()
endif()

embedshard_host_gpus(host_gpus)
find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
  HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  if(host_gpus)
    set(reason "This host has an NVIDIA GPU")
  elseif(cuda_mode STREQUAL "ON")
    set(reason "EMBEDSHARD_CUDA is ON")
  else()
    message(STATUS "embedshard: building for the CPU alone, as nvcc was not found")
    return()
  endif()
  message(FATAL_ERROR
    "${reason}, but nvcc was not found.\n"
    "Install CUDA Toolkit 12 or 13 from https://developer.nvidia.com/cuda-downloads, and put nvcc "
    "on PATH or in /usr/local/cuda/bin.\n"
    "To build for the CPU alone, add CUDA=OFF to make, or -DEMBEDSHARD_CUDA=OFF to cmake.")
endif()

if(CMAKE_CUDA_ARCHITECTURES STREQUAL "release")
  embedshard_architectures_for("75;80;90;100;120" CMAKE_CUDA_ARCHITECTURES)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 90-virtual)
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
elseif(CMAKE_CUDA_ARCHITECTURES STREQUAL "host" AND host_gpus)
  embedshard_architectures_for("${host_gpus}" CMAKE_CUDA_ARCHITECTURES)
elseif(CMAKE_CUDA_ARCHITECTURES STREQUAL "host")
  set(CMAKE_CUDA_ARCHITECTURES 90-real)
endif()
message(STATUS "embedshard: building for the CPU and for CUDA ${CMAKE_CUDA_ARCHITECTURES}")

set(EMBEDSHARD_WITH_CUDA ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # So that the same programs start where there is no GPU.
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know that nvcc takes C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

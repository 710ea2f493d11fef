cmake_minimum_required(VERSION 3.25)

project(embedshard VERSION 0.2.0 LANGUAGES C CXX)

option(EMBEDSHARD_TESTS "Build the tests and benchmarks" ON)
option(EMBEDSHARD_PYTHON "Build the Python package, for the interpreter Python_EXECUTABLE" OFF)
# A newer compiler's or library's warning must not stop a user's build, so only CI turns this on.
option(EMBEDSHARD_WERROR "Make warnings errors" "$ENV{EMBEDSHARD_WERROR}")
set(EMBEDSHARD_SANITIZE "" CACHE STRING "With Clang: address (which includes UBSan) or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(EMBEDSHARD_WERROR)
  set(warnings_as_errors -Werror)
endif()
# Designated initializers leave fields at their defaults on purpose.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;${warnings_as_errors};-Wno-missing-field-initializers>")
# Lets the compiler inline within a shared library, as it does within a program.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
include_directories(${PROJECT_SOURCE_DIR})

include(cmake/Ccache.cmake)
include(cmake/Cuda.cmake)
include(cmake/Rooms.cmake)
include(cmake/Sanitizers.cmake)
find_package(absl REQUIRED)
find_package(Threads REQUIRED)

foreach(folder IN ITEMS base kernels table proto wire wire/credentials wire/lanes wire/local
    wire/stored client/include client/carriers client/carriers/lanes client/carriers/shared
    client/transport server client examples)
  add_subdirectory(${folder})
endforeach()
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()

if(EMBEDSHARD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

find_package(GTest REQUIRED)
include(GoogleTest)

# A GoogleTest program in bin/. A test that needs a GPU has "Cuda" in its full name, and skips
# itself where there is none.
function(embedshard_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
  set_property(GLOBAL APPEND PROPERTY EMBEDSHARD_TEST_PROGRAMS ${name})
endfunction()

# Runs pytest in the caller's folder, on the built package. ctest shows a skip if pytest has skipped
# any test, unless another has failed.
function(embedshard_pytest_suite name)
  add_test(NAME ${name} COMMAND Python::Interpreter -m pytest ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python TIMEOUT 900
    SKIP_REGULAR_EXPRESSION "= [0-9]+ skipped in;= [0-9]+ passed, [0-9]+ skipped in")
endfunction()

# Makes each *_test.py of the calling folder a test named SUITE.file, if Python is built.
function(embedshard_python_tests suite)
  if(NOT EMBEDSHARD_PYTHON)
    return()
  endif()
  file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.py)
  foreach(file IN LISTS files)
    string(REPLACE "_test.py" "" name ${file})
    embedshard_pytest_suite(${suite}.${name} ${file})
  endforeach()
endfunction()

add_subdirectory(kernels)
add_subdirectory(benchmarks)

# The rest spend their time in the libraries and servers, and compile in half the time this way.
add_compile_options($<$<CONFIG:Release>:-O0>)
add_subdirectory(base)
add_subdirectory(table)
add_subdirectory(wire)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(harness)
add_subdirectory(end_to_end)
add_subdirectory(durability)
add_subdirectory(keyed)
add_subdirectory(security)
add_subdirectory(fuzz)
add_subdirectory(conformance)
add_subdirectory(cmake)
add_subdirectory(examples)
add_subdirectory(scripts)
add_subdirectory(python)
add_subdirectory(recovery)
add_subdirectory(replicas)
add_subdirectory(resizing)
add_subdirectory(lifecycle)
add_subdirectory(deploy)
add_subdirectory(release)

# The list that a bundle's gpu-check runs, written once every folder has added its programs.
function(embedshard_list_test_programs)
  get_property(programs GLOBAL PROPERTY EMBEDSHARD_TEST_PROGRAMS)
  list(JOIN programs "\n" lines)
  file(WRITE ${PROJECT_BINARY_DIR}/test-programs.txt "${lines}\n")
endfunction()
cmake_language(DEFER CALL embedshard_list_test_programs)

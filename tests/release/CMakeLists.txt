# The tests build it against an install. This target only lets the linter see its files.
add_library(embedshard_outside_project OBJECT EXCLUDE_FROM_ALL
  outside_project/calls.cc outside_project/main.cc outside_project/types.cc)
target_link_libraries(embedshard_outside_project PRIVATE embedshard_client)

if(NOT EMBEDSHARD_PYTHON)
  return()
endif()

function(embedshard_release_test name file)
  add_test(NAME Release.${name} COMMAND Python::Interpreter -m pytest ${file}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Release.${name} PROPERTIES
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python TIMEOUT 900
    SKIP_REGULAR_EXPRESSION "= [0-9]+ skipped in;= [0-9]+ passed, [0-9]+ skipped in")
endfunction()

embedshard_release_test(Python python_test.py)
embedshard_release_test(Programs programs_test.py)
embedshard_release_test(Chart chart_values_test.py)
if(NOT EMBEDSHARD_SANITIZE)  # The outside project would lack the sanitizer's runtime.
  embedshard_release_test(Package package_test.py)
endif()

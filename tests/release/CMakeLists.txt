# The tests build it against an install. This target only lets the linter see its files.
add_library(embedshard_outside_project OBJECT EXCLUDE_FROM_ALL
  outside_project/calls.cc outside_project/main.cc outside_project/types.cc)
target_link_libraries(embedshard_outside_project PRIVATE embedshard_client)

if(NOT EMBEDSHARD_PYTHON)
  return()
endif()

embedshard_pytest_suite(Release.Python python_test.py)
embedshard_pytest_suite(Release.Programs programs_test.py)
embedshard_pytest_suite(Release.Chart chart_values_test.py)
if(NOT EMBEDSHARD_SANITIZE)  # The outside project would lack the sanitizer's runtime.
  embedshard_pytest_suite(Release.Package package_test.py)
endif()

embedshard_test(host_mirror_test
  SOURCES host_mirror_test.cc ../server/deferred_backend.cc
  LIBRARIES embedshard_host_mirror)

if(NOT EMBEDSHARD_PYTHON)
  return()
endif()

function(embedshard_pytest name)
  add_test(NAME Python.${name} COMMAND Python::Interpreter -m pytest ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Python.${name} PROPERTIES
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python TIMEOUT 900)
endfunction()

embedshard_pytest(Core -m "not gpu" --ignore=pytorch)
embedshard_pytest(Torch -m "not gpu" pytorch)
embedshard_pytest(Cuda -m gpu)
set_tests_properties(Python.Cuda PROPERTIES SKIP_REGULAR_EXPRESSION ": needs a GPU")

if(NOT EMBEDSHARD_PYTHON)
  return()
endif()

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.py)
foreach(file IN LISTS files)
  string(REPLACE "_test.py" "" name ${file})
  add_test(NAME Replicas.${name} COMMAND Python::Interpreter -m pytest ${file}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Replicas.${name} PROPERTIES
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python TIMEOUT 900)
endforeach()

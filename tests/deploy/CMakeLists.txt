if(NOT EMBEDSHARD_PYTHON)
  return()
endif()

# scripts/setup-deploy installs the programs that these run. ctest shows a skip if one is missing,
# unless a test has also failed.
function(embedshard_deploy_test name)
  add_test(NAME Deploy.${name} COMMAND Python::Interpreter -m pytest ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Deploy.${name} PROPERTIES
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python TIMEOUT 900
    SKIP_REGULAR_EXPRESSION "= [0-9]+ skipped in;= [0-9]+ passed, [0-9]+ skipped in")
endfunction()

embedshard_deploy_test(Alerts alerts_test.py)
embedshard_deploy_test(Chart chart_test.py pods_test.py)
embedshard_deploy_test(Compose compose_test.py)
embedshard_deploy_test(Monitoring monitoring_test.py)
embedshard_deploy_test(Manual manual_test.py)

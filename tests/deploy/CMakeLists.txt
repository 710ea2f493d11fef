if(NOT EMBEDSHARD_PYTHON)
  return()
endif()

# scripts/setup-deploy installs the programs that these run.
function(embedshard_deploy_test name)
  embedshard_pytest_suite(Deploy.${name} ${ARGN})
endfunction()

embedshard_deploy_test(Alerts alerts_test.py dashboard_test.py)
embedshard_deploy_test(Chart chart_test.py pods_test.py)
embedshard_deploy_test(Replicas chart_replicas_test.py)
embedshard_deploy_test(Compose compose_test.py)
embedshard_deploy_test(Monitoring monitoring_test.py)
embedshard_deploy_test(Incidents incidents_test.py)
embedshard_deploy_test(Manual manual_test.py)

# It mostly waits for alerts, so it starts first and other tests run beside it.
set_tests_properties(Deploy.Incidents PROPERTIES COST 1000)

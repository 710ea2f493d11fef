embedshard_test(examples_test
  SOURCES criteo_reader_test.cc factorization_machine_test.cc scores_test.cc training_test.cc
  LIBRARIES embedshard_click_model embedshard_fleet_fixture)

foreach(case
    TrainsOnGeneratedClicks TrainsOnStandardInput NamesABadLine ScoresTheSameWhilePrimariesAreKilled
    StopsWhenAShardCannotStart StopsWhenAShardDies StopsOnCtrlC StopsOnSigterm StopsOnSigkill)
  add_test(NAME DemoTest.${case}AndLeavesNoProcess
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/demo_test ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${case})
  set_tests_properties(DemoTest.${case}AndLeavesNoProcess PROPERTIES TIMEOUT 300)
endforeach()

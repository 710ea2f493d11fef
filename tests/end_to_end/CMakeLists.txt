add_library(embedshard_fleet_fixture STATIC fixture.cc)
target_link_libraries(embedshard_fleet_fixture PUBLIC embedshard_test_harness)

# Tests run these pages' examples as they are printed.
set(docs ${PROJECT_SOURCE_DIR}/docs)
configure_file(${docs}/protocol.md ${PROJECT_BINARY_DIR}/share/docs/protocol.md COPYONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${docs}/cpp-client.md)
file(READ ${docs}/cpp-client.md page)
string(REGEX MATCH "```cpp\n([^`]*)```" block "${page}")
file(GENERATE OUTPUT cpp_client_example.h CONTENT "${CMAKE_MATCH_1}")

embedshard_test(end_to_end_test
  SOURCES cli_test.cc edges_test.cc programs_test.cc rows_test.cc tables_test.cc
  LIBRARIES embedshard_fleet_fixture)
embedshard_test(trainers_test
  SOURCES interruption_test.cc lanes_test.cc packed_test.cc ride_test.cc trainers.cc wire_test.cc
    writer_failures_test.cc writer_steps_test.cc
  LIBRARIES embedshard_fleet_fixture embedshard_in_process)
target_include_directories(end_to_end_test SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

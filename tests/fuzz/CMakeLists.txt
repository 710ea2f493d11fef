add_library(embedshard_fuzz_targets STATIC checkpoint.cc mutation.cc request.cc weights.cc wire.cc)
target_link_libraries(embedshard_fuzz_targets PUBLIC embedshard_client embedshard_service)
embedshard_test(fuzz_test SOURCES fuzz_test.cc LIBRARIES embedshard_fuzz_targets)

add_library(embedshard_fuzzer OBJECT fuzzer.cc)
target_link_libraries(embedshard_fuzzer PUBLIC embedshard_fuzz_targets)
if(EMBEDSHARD_SANITIZE STREQUAL "address")
  set_target_properties(embedshard_client embedshard_proto embedshard_service embedshard_shard
    embedshard_tables PROPERTIES EMBEDSHARD_FUZZED ON)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE embedshard_fuzzer -fsanitize=fuzzer)
endif()

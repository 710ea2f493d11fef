embedshard_test(server_test
  SOURCES deferred_backend.cc shard_test.cc writers_test.cc
  LIBRARIES embedshard_service)

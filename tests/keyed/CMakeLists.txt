embedshard_test(keyed_test
  SOURCES host_tier_test.cc keyed_test.cc model_test.cc ../server/deferred_backend.cc
  LIBRARIES embedshard_fleet_fixture embedshard_shard)

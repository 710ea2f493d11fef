file(COPY version1 version1-stopped DESTINATION ${PROJECT_BINARY_DIR}/share/durability)

embedshard_test(durability_test
  SOURCES checkpoint_test.cc fault_test.cc job.cc ordered_tables.cc proxy.cc
    sample_test.cc table_files_test.cc
  LIBRARIES embedshard_fleet_fixture embedshard_server_rpc)
embedshard_test(crash_test SOURCES crash_test.cc volume_test.cc LIBRARIES embedshard_server_rpc)

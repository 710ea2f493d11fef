embedshard_test(client_test
  SOURCES addresses_test.cc routing_test.cc whole_file_test.cc
  LIBRARIES embedshard_client)

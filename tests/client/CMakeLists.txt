embedshard_test(client_test
  SOURCES addresses_test.cc routing_test.cc
  LIBRARIES embedshard_client)

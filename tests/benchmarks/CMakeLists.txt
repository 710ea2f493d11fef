find_package(nlohmann_json REQUIRED)

add_executable(kernel_benchmark kernel_benchmark.cc measure.cc problem.cc verify.cc workloads.cc)
target_link_libraries(kernel_benchmark PRIVATE
  embedshard_kernels absl::flags absl::flags_parse absl::str_format nlohmann_json::nlohmann_json
  Threads::Threads)

# The benchmark's own comparison with float64, on workloads that a CPU does quickly.
add_test(NAME KernelBenchmark.ResultsMatchTheReference
  COMMAND kernel_benchmark --device=cpu --workloads=sequence,group55,dim-17 --repeats=0)

add_executable(keyed_benchmark keyed_benchmark.cc workloads.cc)
target_link_libraries(keyed_benchmark PRIVATE embedshard_server_engine absl::flags absl::flags_parse)
add_test(NAME KeyedBenchmark.KeyedTablesMatchIndexedOnes
  COMMAND keyed_benchmark --device=cpu --shrink=200 --repeats=1)

add_executable(eviction_benchmark eviction_benchmark.cc)
target_link_libraries(eviction_benchmark PRIVATE embedshard_server_engine absl::flags absl::flags_parse)
add_test(NAME EvictionBenchmark.FullTablesDropARowForEachNewId
  COMMAND eviction_benchmark --device=cpu --rows=100000 --steps=40)

if(EMBEDSHARD_WITH_CUDA)
  add_executable(transfer_floor transfer_floor.cu)
  target_link_libraries(transfer_floor PRIVATE OpenSSL::Crypto)
endif()

target_sources(embedshard_kernels PRIVATE
  arrays/checker.cu
  arrays/copies.cu
  arrays/deduplicate.cu
  arrays/jagged_checker.cu
  arrays/operations.cu
  arrays/partition.cu
  arrays/rows.cu
  arrays/screen.cu
  cuda_backend.cc
  lookup/pool_by_max.cu
  lookup/pool_long_bags.cu
  lookup/pool_short_bags.cu
  runtime/code_version.cu
  runtime/device_scope.cc
  runtime/ferry.cc
  runtime/gpu_sharing.cc
  runtime/mapping.cc
  runtime/memory.cc
  runtime/queue.cc
  runtime/regions.cc
  sort/pair_sort.cu
  sort/running_sum.cu
  sort/sort.cu
  sums/count_bags.cu
  update/backward.cu
  update/id_weight_gradients.cu
  update/plan.cu)
target_compile_definitions(embedshard_kernels PRIVATE EMBEDSHARD_WITH_CUDA)
target_link_libraries(embedshard_kernels PRIVATE CUDA::cudart_static)
set_target_properties(embedshard_kernels PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
# Only the multiply-adds that are written as fmaf are fused, so that every path rounds alike.
target_compile_options(embedshard_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)
if(EMBEDSHARD_WERROR)
  target_compile_options(embedshard_kernels PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Wall,-Werror>")
endif()

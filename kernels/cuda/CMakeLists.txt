target_sources(embedshard_kernels PRIVATE
  backward.cu
  checker.cu
  code_version.cu
  copies.cu
  count_bags.cu
  cuda_backend.cc
  deduplicate.cu
  device_scope.cc
  gpu_sharing.cc
  id_weight_gradients.cu
  mapping.cc
  memory.cc
  operations.cu
  partition.cu
  plan.cu
  pool_by_max.cu
  pool_long_bags.cu
  pool_short_bags.cu
  queue.cc
  regions.cc
  rows.cu
  running_sum.cu
  sort.cu)
target_compile_definitions(embedshard_kernels PRIVATE EMBEDSHARD_WITH_CUDA)
target_link_libraries(embedshard_kernels PRIVATE CUDA::cudart_static)
set_target_properties(embedshard_kernels PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
# Only the multiply-adds that are written as fmaf are fused, so that every path rounds alike.
target_compile_options(embedshard_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-Werror=all-warnings;-Xcompiler=-Wall,-Werror>")

# Shared, so that a bundle holds one copy of the GPU code and not one in each program.
add_library(embedshard_kernels SHARED backend.cc block_pool.cc check.cc fault.cc)
target_link_libraries(embedshard_kernels
  PUBLIC absl::status absl::statusor
  PRIVATE absl::str_format absl::strings Threads::Threads)

add_subdirectory(cpu)
if(EMBEDSHARD_WITH_CUDA)
  add_subdirectory(cuda)
endif()

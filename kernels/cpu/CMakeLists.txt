set(sources
  arrays/check.cc
  arrays/check_jagged.cc
  arrays/copy_rows.cc
  arrays/deduplicate.cc
  arrays/initialize.cc
  arrays/operations.cc
  arrays/partition.cc
  cpu_backend.cc
  lookup/lookup.cc
  runtime/host_limits.cc
  runtime/host_memory.cc
  runtime/slices.cc
  runtime/sort.cc
  runtime/thread_pool.cc
  update/apply.cc
  update/id_weight_gradients.cc
  update/plan.cc)
target_sources(embedshard_kernels PRIVATE ${sources})

# Without contraction, every instruction set gives the same bits. The next two flags change no
# result, and let loops with square roots and selects vectorize. Vectors are passed only to
# functions that are always inlined, so their calling convention does not matter.
set_source_files_properties(${sources} TARGET_DIRECTORY embedshard_kernels PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno;-fno-trapping-math;-Wno-psabi")

set(sources
  apply.cc
  check.cc
  copy_rows.cc
  cpu_backend.cc
  deduplicate.cc
  host_limits.cc
  host_memory.cc
  id_weight_gradients.cc
  initialize.cc
  lookup.cc
  operations.cc
  partition.cc
  plan.cc
  slices.cc
  sort.cc
  thread_pool.cc)
target_sources(embedshard_kernels PRIVATE ${sources})

# Without contraction, every instruction set gives the same bits. The next two flags change no
# result, and let loops with square roots and selects vectorize. Vectors are passed only to
# functions that are always inlined, so their calling convention does not matter.
set_source_files_properties(${sources} TARGET_DIRECTORY embedshard_kernels PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno;-fno-trapping-math;-Wno-psabi")

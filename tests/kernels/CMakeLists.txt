embedshard_test(kernels_test
  SOURCES
    backend_test.cc
    check_test.cc
    copy_rows_test.cc
    cpu_test.cc
    deduplicate_test.cc
    determinism_test.cc
    device_check_test.cc
    half_test.cc
    initialize_test.cc
    jagged_test.cc
    large_table_test.cc
    lookup_test.cc
    memory_test.cc
    overflow_test.cc
    placement_test.cc
    property_test.cc
    repeats_test.cc
    rounding_test.cc
    routing_test.cc
    sort_test.cc
    update_test.cc

    comparison.cc
    device_arrays.cc
    device_batch.cc
    fixture.cc
    reference.cc
    scenario.cc
  LIBRARIES embedshard_kernels absl::str_format)
# Tests are slow to compile with full optimization, and gain little from it.
target_compile_options(kernels_test PRIVATE $<$<CONFIG:Release>:-O1> -ffp-contract=off)

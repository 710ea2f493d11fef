# Kept out of bin/, which is what a bundle holds.
add_executable(fake_gpu_test fake_gpu_test.cc)
target_link_libraries(fake_gpu_test PRIVATE GTest::gtest_main)
set_target_properties(fake_gpu_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_test(NAME GpuCheckTest.PassesOnlyWhenEveryGpuTestRanAndPassed
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu_check_test $<TARGET_FILE:fake_gpu_test>)

if(EMBEDSHARD_PYTHON)
  add_test(NAME Rooms.IncludesPointOneWay COMMAND Python::Interpreter
    ${PROJECT_SOURCE_DIR}/scripts/rooms.py ${PROJECT_SOURCE_DIR} ${EMBEDSHARD_ROOMS_FILE})
  embedshard_pytest_suite(Rooms.Checker -p no:cacheprovider rooms_test.py)
endif()

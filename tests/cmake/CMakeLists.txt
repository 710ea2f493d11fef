# Runs `cmake ARGUMENTS` with the fake nvidia-smi for `gpus`, and expects output that matches.
function(configure_test name gpus expected)
  add_test(NAME ConfigureTest.${name} COMMAND ${CMAKE_COMMAND} ${ARGN})
  set_tests_properties(ConfigureTest.${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "${expected}"
    ENVIRONMENT "FAKE_GPUS=${gpus};CUDACXX="
    ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${CMAKE_CURRENT_SOURCE_DIR}/host/bin")
endfunction()

# Programs are looked for only under host/, which has no nvcc.
set(without_nvcc
  -DCMAKE_FIND_ROOT_PATH=${CMAKE_CURRENT_SOURCE_DIR}/host -DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY
  -DCMAKE_PROGRAM_PATH=/bin -P ${PROJECT_SOURCE_DIR}/cmake/Cuda.cmake)
configure_test(WithoutNvccBuildsForTheCpuAndSaysSo "" "CPU alone, as nvcc was not found"
  ${without_nvcc})
configure_test(WithAGpuButNoNvccStops "9.0" "CMake Error.*has an NVIDIA GPU.*cuda-downloads"
  ${without_nvcc})
configure_test(OffBuildsForTheCpuOnAGpuHost "9.0" "CPU alone, as EMBEDSHARD_CUDA is OFF"
  -DEMBEDSHARD_CUDA=OFF ${without_nvcc})
configure_test(OnWithoutNvccStops "" "CMake Error.*EMBEDSHARD_CUDA is ON.*cuda-downloads"
  -DEMBEDSHARD_CUDA=ON ${without_nvcc})
configure_test(AnUnknownModeStops "" "CMake Error.*is 'maybe'" -DEMBEDSHARD_CUDA=maybe
  ${without_nvcc})

if(EMBEDSHARD_WITH_CUDA)
  function(architectures_test name gpus expected)
    configure_test(${name} "${gpus}" "for CUDA ${expected}\n.*Generating done" --fresh -G Ninja
      -S ${CMAKE_CURRENT_SOURCE_DIR}/probe -B ${CMAKE_CURRENT_BINARY_DIR}/${name}
      -DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER} ${ARGN})
  endfunction()
  # A dot stands for the semicolon between architectures.
  architectures_test(BuildsForSm90WithoutAGpu "" "90-real")
  architectures_test(BuildsForTheHostsGpusWithPtxForAnUnknownOne "8.0 8.0 7.5 99.0"
    "80-real.75-real.90-virtual")
  architectures_test(ReleaseBuildsEachGenerationAndPtx "8.6"
    "75-real.80-real.90-real.(100-real.120-real.)?90-virtual" -DCMAKE_CUDA_ARCHITECTURES=release)
endif()

if(NOT EMBEDSHARD_SANITIZE)  # The outside project would lack the sanitizer's runtime.
  add_test(NAME InstallTest.AnOutsideProjectFindsTheClientAndTrains
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install_test ${PROJECT_BINARY_DIR})
  string(JOIN ":" prefixes ${CMAKE_PREFIX_PATH})
  set_tests_properties(InstallTest.AnOutsideProjectFindsTheClientAndTrains PROPERTIES
    ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE_PREFIX_PATH=${prefixes}")
endif()

# Shared, so that a bundle holds one copy of the GPU code and not one in each program.
embedshard_room(KIND SHARED USES base)

add_subdirectory(cpu)
if(EMBEDSHARD_WITH_CUDA)
  add_subdirectory(cuda)
endif()

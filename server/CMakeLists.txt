find_package(prometheus-cpp CONFIG REQUIRED GLOBAL)

foreach(room IN ITEMS storage engine writers state metrics request checkpoint rpc grpc)
  add_subdirectory(${room})
endforeach()

embedshard_define_version()
embedshard_room(NAME embedshard-server KIND PROGRAM
  USES base/command_line server/grpc
  PRIVATE embedshard_health prometheus-cpp::pull absl::synchronization)

find_package(prometheus-cpp CONFIG REQUIRED GLOBAL)

foreach(room IN ITEMS
    storage engine writers state metrics request store checkpoint arbiter replication resizing peers
    rpc grpc local lanes host flags)
  add_subdirectory(${room})
endforeach()

embedshard_room(NAME embedshard-server KIND PROGRAM USES server/flags server/peers
  PRIVATE absl::synchronization)

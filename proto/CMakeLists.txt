# From version 22 on, only Protobuf's own package file knows what it links. Debian's has none.
find_package(Protobuf CONFIG QUIET GLOBAL)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED GLOBAL)
endif()

# Compiles the .proto files named, without their suffix, and sets `sources` to the C++ files.
function(embedshard_generate sources)
  set(out ${CMAKE_CURRENT_BINARY_DIR})
  list(TRANSFORM ARGN APPEND .proto OUTPUT_VARIABLE protos)
  list(TRANSFORM ARGN APPEND .pb.cc OUTPUT_VARIABLE generated)
  list(TRANSFORM generated PREPEND ${out}/)
  list(TRANSFORM generated REPLACE "\\.cc$" ".h" OUTPUT_VARIABLE headers)
  add_custom_command(
    OUTPUT ${generated} ${headers}
    COMMAND protobuf::protoc -I. --cpp_out=${out} ${protos}
    DEPENDS ${protos}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    VERBATIM)
  set(${sources} ${generated} PARENT_SCOPE)
endfunction()

set(files checkpoint lane manifest replica resize shard shard_state sharing table tensor)
list(TRANSFORM files PREPEND embedshard/v1/)
embedshard_generate(messages ${files} embedshard/etcd/kv)
embedshard_room(SOURCES ${messages} PUBLIC protobuf::libprotobuf)
target_include_directories(embedshard_proto SYSTEM PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)

# For reflection. It is apart, as a client's program may have its own copy.
embedshard_generate(health grpc/health/v1/health)
add_library(embedshard_health STATIC ${health})
target_link_libraries(embedshard_health PUBLIC embedshard_proto)

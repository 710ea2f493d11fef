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

# The services, for a shard alone: the client calls methods by name.
set(protos checkpoint replica resize shard)
list(TRANSFORM protos PREPEND embedshard/v1/)
list(TRANSFORM protos REPLACE "(.+)" "${CMAKE_CURRENT_BINARY_DIR}/\\1.grpc.pb.cc"
  OUTPUT_VARIABLE services)
list(TRANSFORM services REPLACE "\\.cc$" ".h" OUTPUT_VARIABLE headers)
list(TRANSFORM protos APPEND .proto)
add_custom_command(
  OUTPUT ${services} ${headers}
  COMMAND protobuf::protoc -I. --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
    --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${protos}
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)
add_library(embedshard_services STATIC ${services})
target_link_libraries(embedshard_services PUBLIC embedshard_proto gRPC::grpc++)

# For reflection. It is apart, as a client's program may have its own copy.
embedshard_generate(health grpc/health/v1/health)
add_library(embedshard_health STATIC ${health})
target_link_libraries(embedshard_health PUBLIC embedshard_proto)

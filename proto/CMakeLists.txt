find_package(Protobuf REQUIRED GLOBAL)
find_package(gRPC CONFIG REQUIRED GLOBAL)
find_package(nlohmann_json REQUIRED GLOBAL)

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

# What client and server agree on about tables, files and payloads. Knows no protobuf.
add_library(embedshard_tables STATIC
  frame.cc host_port.cc payload.cc pem_mirror.cc row_field.cc safetensors.cc sharing_socket.cc
  table_checks.cc table_definition.cc task_queue.cc token_file.cc)
target_link_libraries(embedshard_tables
  PUBLIC embedshard_kernels Threads::Threads
  PRIVATE absl::str_format absl::strings nlohmann_json::nlohmann_json)

# For the programs alone: a library must not bring flags into its host.
add_library(embedshard_command_line STATIC command_line.cc)
target_link_libraries(embedshard_command_line
  PUBLIC absl::flags absl::statusor
  PRIVATE absl::flags_parse absl::str_format absl::strings absl::time)

# The messages, and their conversion to and from the types above. Knows no gRPC.
set(files checkpoint manifest shard shard_state sharing table tensor)
list(TRANSFORM files PREPEND embedshard/v1/)
embedshard_generate(messages ${files})
add_library(embedshard_proto STATIC ${messages} table_codec.cc tensor_codec.cc)
target_include_directories(embedshard_proto SYSTEM PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(embedshard_proto
  PUBLIC embedshard_tables protobuf::libprotobuf absl::str_format absl::strings)

# For reflection. Objects, because nothing refers to them and an archive would drop them.
embedshard_generate(health grpc/health/v1/health)
add_library(embedshard_health OBJECT ${health})
target_link_libraries(embedshard_health PUBLIC embedshard_proto)

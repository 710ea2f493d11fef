add_executable(embedshard bench.cc inspect.cc main.cc signals.cc store.cc text.cc)
target_compile_definitions(embedshard PRIVATE EMBEDSHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(embedshard PRIVATE
  embedshard_client embedshard_command_line absl::cleanup absl::str_format absl::strings absl::time)

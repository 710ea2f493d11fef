add_executable(embedshard bench.cc inspect.cc main.cc store.cc text.cc)
target_compile_definitions(embedshard PRIVATE EMBEDSHARD_VERSION="${PROJECT_VERSION}")
target_link_libraries(embedshard PRIVATE
  embedshard_client absl::cleanup absl::flags absl::flags_parse absl::str_format absl::strings absl::time)

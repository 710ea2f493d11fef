# The promised API.
embedshard_room(KIND INTERFACE USES table)
target_include_directories(embedshard_client_include INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)

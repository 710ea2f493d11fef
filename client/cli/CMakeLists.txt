embedshard_define_version()
embedshard_room(NAME embedshard KIND PROGRAM
  USES base/command_line client/api
  PRIVATE absl::cleanup absl::time)

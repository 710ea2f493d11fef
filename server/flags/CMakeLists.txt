# The server's flags. They are global, so a library for users' programs must not use this room.
embedshard_define_version()
embedshard_room(USES base/command_line server/host)

embedshard_define_version()
embedshard_room(USES server/writers PUBLIC prometheus-cpp::core)

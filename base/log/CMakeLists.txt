find_package(spdlog CONFIG REQUIRED)

embedshard_room(USES base PRIVATE spdlog::spdlog)

find_package(nlohmann_json REQUIRED GLOBAL)

# What a table is, and the files that hold its weights. Knows no protobuf.
embedshard_room(USES kernels PRIVATE nlohmann_json::nlohmann_json)

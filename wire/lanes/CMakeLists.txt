find_package(OpenSSL REQUIRED GLOBAL)

# What both ends of a lane do.
embedshard_room(USES wire/credentials PRIVATE OpenSSL::SSL)

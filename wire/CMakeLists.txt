find_package(gRPC CONFIG REQUIRED GLOBAL)

# What both ends of a call share. Only slices.h knows gRPC.
embedshard_room(USES proto table)

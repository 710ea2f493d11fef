find_package(gRPC CONFIG REQUIRED GLOBAL)
set(gRPC_VERSION ${gRPC_VERSION} PARENT_SCOPE)

# What both ends of a call share. Only slices.h knows gRPC.
embedshard_room(USES proto table)

# The client's end of lanes.
embedshard_room(USES client/carriers wire/lanes)

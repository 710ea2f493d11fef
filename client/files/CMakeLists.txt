# Moves a table's weights to and from files on the client's host.
embedshard_room(USES client/admin wire/stored)

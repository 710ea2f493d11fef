# Joins the client and the server: a shard in a trainer's own process.
embedshard_room(NAME embedshard_in_process USES client/api server/host server/peers)

# Turns gradients into numbered parts, and judges the replies.
embedshard_room(USES client/routing)

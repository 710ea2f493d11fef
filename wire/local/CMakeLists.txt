# What two processes on one host share: mailboxes, and the socket that hands out memory.
embedshard_room(USES wire)

# Tokens and certificates, in files that may change.
embedshard_room(USES wire)

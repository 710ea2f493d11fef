# All but a step: tables, rows, files, checkpoints and audits.
embedshard_room(USES client/update)

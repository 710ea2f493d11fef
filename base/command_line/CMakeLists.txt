# For the programs and the Python module alone: a library must not bring flags into its host.
embedshard_room(USES base PUBLIC absl::flags PRIVATE absl::flags_parse absl::time)

# Puts the shards on GPUs, through the NVIDIA Container Toolkit. They share the host's GPU 0 unless
# SHARD_0_GPU or SHARD_1_GPU names another.
services:
  shard-0:
    image: embedshard:gpu
    build: {target: gpu}
    command: [--shard_index=0, "--device=cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${SHARD_0_GPU:-0}"]}]

  shard-1:
    image: embedshard:gpu
    command: [--shard_index=1, "--device=cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${SHARD_1_GPU:-0}"]}]

  checkpoints:
    image: embedshard:gpu

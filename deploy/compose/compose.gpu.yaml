# Puts the shards on GPUs, through the NVIDIA Container Toolkit. They share the host's GPU 0 unless
# SHARD_0_GPU or SHARD_1_GPU names another. So do the copies of compose.replicas.yaml, unless
# SHARD_0_1_GPU (shard 0, copy 1) or its like does.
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

  shard-0-1:
    profiles: [replicas-2, replicas-3]
    image: embedshard:gpu
    command: [--shard_index=0, --replica_index=1, "--device=cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${SHARD_0_1_GPU:-0}"]}]

  shard-1-1:
    profiles: [replicas-2, replicas-3]
    image: embedshard:gpu
    command: [--shard_index=1, --replica_index=1, "--device=cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${SHARD_1_1_GPU:-0}"]}]

  shard-0-2:
    profiles: [replicas-3]
    image: embedshard:gpu
    command: [--shard_index=0, --replica_index=2, "--device=cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${SHARD_0_2_GPU:-0}"]}]

  shard-1-2:
    profiles: [replicas-3]
    image: embedshard:gpu
    command: [--shard_index=1, --replica_index=2, "--device=cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${SHARD_1_2_GPU:-0}"]}]

  checkpoints:
    image: embedshard:gpu

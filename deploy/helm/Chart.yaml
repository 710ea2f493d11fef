apiVersion: v2
name: embedshard
description: A fleet of embedshard parameter servers, one copy of a shard to a pod.
type: application
version: 0.2.0
appVersion: 0.2.0
# A shard takes its index from the pod-index label, which came with 1.28.
kubeVersion: ">=1.28.0-0"

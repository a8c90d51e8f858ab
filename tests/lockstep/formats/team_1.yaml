version: 1
name: team
api-server-count: 2
max-model-len: 4K
models:
  - model: org/chat
    served-model-name: chat
    tensor-parallel-size: 2
    max-model-len: 8K
    kv-offloading-size: 0.5
  - model: org/embedder
    served-model-name: embed
    min-replicas: 0
    idle-timeout-s: 60

# lockstep serve --config configs/team.yaml
#
# Eight GPUs for a team: a chat model that grows under load, an embedder, and a model that holds a
# GPU only while it is used. docs/deployments.md explains these, and how to change them while they
# serve. Keep the keys out of this file: set LOCKSTEP_ADMIN_KEY, and list the tenants in a file.
version: 1

# A model's option up here is the default of every entry, and of models that are deployed later.
gpu-memory-utilization: 0.92

models:
  - model: Qwen/Qwen2.5-7B-Instruct
    served-model-name: chat
    tensor-parallel-size: 2
    min-replicas: 2
    max-replicas: 3
    enable-auto-tool-choice: true

  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embed
    max-queued-requests: 4096

  - model: Qwen/Qwen2.5-Coder-7B-Instruct
    served-model-name: code
    replicas: 0
    min-replicas: 0
    idle-timeout-s: 900

host: 127.0.0.1
port: 8000
grpc-port: 50051

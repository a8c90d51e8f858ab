# lockstep serve --config configs/serve.yaml
#
# Eight GPUs as four groups of two. Flags override these lines, and `lockstep serve --help` lists
# every option. Keep the API key out of this file: set LOCKSTEP_API_KEY.
version: 1
model: Qwen/Qwen2.5-7B-Instruct
served-model-name: chat
tensor-parallel-size: 2
replicas: 4

max-num-seqs: 256
gpu-memory-utilization: 0.92
enable-prefix-caching: true

# The formats of tool calls and reasoning are found in the chat template.
enable-auto-tool-choice: true
tool-call-parser: auto

host: 127.0.0.1
port: 8000
grpc-port: 50051

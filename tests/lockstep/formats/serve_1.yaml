version: 1
model: org/model
revision: 1.10
served-model-name:
  - chat
  - default
tensor_parallel_size: 2
data-parallel-size: 3
max-model-len: 32K
gpu-memory-utilization: 0.85
enable-prefix-caching: false
speculative-config: {method: ngram, num_speculative_tokens: 3}
hf-overrides: '{"rope_theta": 1e6}'
allowed-origins: https://example.com
swap-space: 4
tokenizer:
port: 8080

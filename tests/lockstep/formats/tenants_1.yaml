version: 1
tenants:
  - name: search
    key: "sk-made-up"
    weight: 3
    max-concurrent-requests: 64
    tokens-per-minute: 200_000
    best-priority: -1
    models: [chat]
  - name: 007
    key: [010, "*next"]
    key_sha256: b1e99324505bd32da0e1f85dcf5e19a09db0481e8a15f62c41eb320304a8e927
    models: embed

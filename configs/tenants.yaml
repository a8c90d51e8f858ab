# lockstep serve --config configs/team.yaml --tenants configs/tenants.yaml
#
# Who may use the models of team.yaml. docs/tenants.md explains the fields. No key has these digests:
# replace each with the output of `printf %s "$KEY" | sha256sum`.
version: 1
tenants:
  - name: search
    key-sha256: "0000000000000000000000000000000000000000000000000000000000000001"
    models: [chat, embed]
    weight: 3

  - name: nightly
    key-sha256: "0000000000000000000000000000000000000000000000000000000000000002"
    max-concurrent-requests: 64
    best-priority: 10

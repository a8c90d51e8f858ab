# The hosts of on-premises.yaml, with the models of ../team.yaml and the tenants of ../tenants.yaml.
# From the checkout's root:
#
#   ray up configs/ray/on-premises-team.yaml
#
# docs/deploy.md shows how to roll a model over to a new version, and how to change the tenants.
cluster_name: lockstep

provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips: [10.0.0.2]  # [] for one host with all eight

# `ray up` copies this key to the head, which logs in to the workers with it.
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/lockstep

file_mounts:
  ~/lockstep: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

head_setup_commands:
  - ~/lockstep/configs/ray/install.sh head admin-key
worker_setup_commands:
  - ~/lockstep/configs/ray/install.sh

head_start_ray_commands:
  - ray stop
  # Ray's second autoscaler counts the head among the workers, and so leaves one host out.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --node-ip-address=$LOCKSTEP_NODE_IP
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - >-
    lockstep serve --config ~/lockstep/configs/team.yaml --address auto --detach
    --host $LOCKSTEP_NODE_IP --device cuda --tenants ~/lockstep/configs/tenants.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$LOCKSTEP_NODE_IP

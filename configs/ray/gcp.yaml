# Eight A100 on Google Cloud, behind a head with no GPU. Set project_id. Then, from the checkout's
# root, with google-api-python-client and cryptography installed:
#
#   ray up configs/ray/gcp.yaml
#
# This file passes Ray's schema, and has never been launched.
cluster_name: lockstep
max_workers: 1  # raise it here and below, with --max-replicas, to grow under load

# The default network lets in SSH and its own machines, and nothing else on Ray's ports or ours.
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: your-project

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      machineType: n2-standard-8
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 500
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
  a100:
    min_workers: 1
    max_workers: 1
    resources: {CPU: 96, GPU: 8}
    node_config:
      machineType: a2-highgpu-8g
      disks: *disks
      scheduling:
        - onHostMaintenance: TERMINATE  # a machine with GPUs cannot migrate

file_mounts:
  ~/lockstep: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

# The image's first boot may still hold apt's lock.
setup_commands:
  - cloud-init status --wait || true
  - sudo apt-get update -q && sudo apt-get -o DPkg::Lock::Timeout=600 install -qy g++ python3-dev python3-venv
head_setup_commands:
  - ~/lockstep/configs/ray/install.sh head
  - pip install google-api-python-client cryptography  # for Ray's autoscaler
worker_setup_commands:
  - ~/lockstep/configs/ray/install.sh

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --node-ip-address=$LOCKSTEP_NODE_IP
    --autoscaling-config=~/ray_bootstrap_config.yaml
  # For several models and tenants, see on-premises-team.yaml.
  - >-
    lockstep serve --config ~/lockstep/configs/serve.yaml --address auto --detach
    --host $LOCKSTEP_NODE_IP --device cuda --tensor-parallel-size 2 --replicas 4

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$LOCKSTEP_NODE_IP

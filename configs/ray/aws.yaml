# Eight A100 on AWS, behind a head with no GPU. From the checkout's root, with boto3 installed:
#
#   ray up configs/ray/aws.yaml
#
# This file passes Ray's schema, and has never been launched.
cluster_name: lockstep
max_workers: 1  # raise it here and below, with --max-replicas, to grow under load

# Ray's own security group lets in SSH, and the nodes' traffic to each other.
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false  # so that `ray down` leaves no disk to pay for

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disks
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3}
  a100:
    min_workers: 1
    max_workers: 1
    resources: {CPU: 96, GPU: 8}
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: *image
      BlockDeviceMappings: *disks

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
  - pip install boto3  # for Ray's autoscaler
worker_setup_commands:
  - ~/lockstep/configs/ray/install.sh

head_start_ray_commands:
  - ray stop
  # The head launches the workers, and the role that Ray gives it may use EC2 and S3 but not SSM.
  # So the head names its own image, which `ray up` resolved with your credentials.
  - >-
    image=$(cloud-init query ds.meta_data.ami_id | grep -Eo 'ami-[0-9a-f]+') &&
    sed -Ei "s|resolve:ssm:[-/._a-zA-Z0-9]+|$image|g" ~/ray_bootstrap_config.yaml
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

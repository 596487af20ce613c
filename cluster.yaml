# A Ray cluster on AWS for `ray up cluster.yaml`. See docs/cluster.md.
# It is checked against Ray's schema and scheduler, but has not been tried on AWS.

cluster_name: sgt-ray
auth_mode: token
max_workers: 25
upscaling_speed: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # No CPUs for tasks, which also tells a build that the cluster can grow.
    # Its 16 GiB plan about 400M documents.
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.large
      # Make a group as docs/cluster.md says, and put its id here. Until then, `ray up` stops.
      # Every node type must name it: for one that names none, Ray opens port 22 to the world.
      SecurityGroupIds: &group [sg-YOUR-GROUP]
      # EC2 looks these public parameters up at launch, so they serve in every region.
      ImageId: &ubuntu resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}

  cpu:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: m6i.4xlarge
      SecurityGroupIds: *group
      ImageId: *ubuntu
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      # It reaches only your bucket. The head has Ray's role, which can also start machines.
      IamInstanceProfile: &role {Name: sgt-ray-worker}

  # For `score.gpus`: one L4 each. With no CPUs for Ray, it gets no other work.
  score:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 0}
    node_config:
      InstanceType: g6.2xlarge
      SecurityGroupIds: *group
      # Ubuntu 24.04 with an NVIDIA driver of 580 or later, which the torch in jobs/train.yaml needs.
      ImageId: &nvidia resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: *disk
      IamInstanceProfile: *role

  gpu:
    min_workers: 0
    # One node has eight H100s. Several need EFA in one zone, which this file does not set up.
    # Without it they would exchange gradients over TCP, and mostly wait.
    max_workers: 1
    resources: {}
    # `sgt build` never runs on a node with this label, and so never starts one.
    labels: {sgt-ray/training-only: "true"}
    node_config:
      InstanceType: p5.48xlarge
      SecurityGroupIds: *group
      ImageId: *nvidia
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}
      IamInstanceProfile: *role

# Ray's defaults would use the image's Python, and may install a nightly Ray.
setup_commands:
  # Ubuntu's own Python takes no packages. One version of uv gives every node the same Python.
  - test -x ~/.local/bin/uv || (curl -LsSf https://astral.sh/uv/0.13.15/install.sh | sh)
  - test -d ~/ray-env || ~/.local/bin/uv venv --seed --python 3.11 ~/ray-env
  - grep -q ray-env ~/.bashrc || echo 'export PATH="$HOME/ray-env/bin:$PATH"' >> ~/.bashrc
  - ~/ray-env/bin/pip install "ray[data,default]==2.61.0" boto3
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076

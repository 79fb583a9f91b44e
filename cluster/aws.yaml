# An on-demand head, and spot GPU workers that scale to zero. See docs/cloud.md.
# From the repository's root, after filling in each CHANGE-ME:
#   fairdyn plan jobs/pythia-all.toml --cluster cluster/aws.yaml
#   ray up cluster/aws.yaml
cluster_name: fairdyn
auth_mode: token
max_workers: 8
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c,us-west-2d  # tried in turn when spot capacity is short
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: ray

# ImageId: torch's CUDA 13 wheels need NVIDIA driver 580 or later, and Ray's default image has a CUDA 11 driver.
# This prints the id of a current image with Docker and a driver, for both node types:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
available_node_types:
  head:
    resources: {CPU: 0}  # the head plans, stores and reports; it never scores
    node_config:
      InstanceType: m6i.xlarge
      ImageId: CHANGE-ME
      # Without a group of your own, the launcher makes one that opens SSH to everyone.
      SecurityGroupIds: [CHANGE-ME]
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  spot_gpu:
    min_workers: 0
    max_workers: 8
    # memory: 70% of 64 GiB. Ray gives the rest to its object store.
    resources: {CPU: 8, GPU: 1, memory: 48000000000, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: CHANGE-ME
      InstanceMarketOptions: {MarketType: spot}
      SecurityGroupIds: [CHANGE-ME]
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 400, VolumeType: gp3, Throughput: 750, Iops: 6000}}
head_node_type: head

file_mounts: {~/fairdyn: .}
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
setup_commands:
  - pip install ~/fairdyn

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379

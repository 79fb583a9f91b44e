# An on-demand head, and spot GPU workers that scale to zero. See docs/cloud.md.
# From the repository's root, after filling in each CHANGE-ME:
#   fairdyn plan jobs/pythia-all.toml --cluster cluster/gcp.yaml
#   ray up cluster/gcp.yaml
cluster_name: fairdyn
auth_mode: token
max_workers: 8
idle_timeout_minutes: 3

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: CHANGE-ME

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: ray

# sourceImage: torch's CUDA 13 wheels need NVIDIA driver 580 or later.
# diskType: the default, pd-standard, is slower than the downloads. Its zone must equal availability_zone.
available_node_types:
  head:
    resources: {CPU: 0}  # the head plans, stores and reports; it never scores
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            sourceImage: &image projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
  spot_gpu:
    min_workers: 0
    max_workers: 8
    # memory: 70% of 85 GB. The GCP launcher does not fill it in.
    resources: {CPU: 12, GPU: 1, memory: 60000000000, "accelerator_type:A100": 1}
    node_config:
      machineType: a2-highgpu-1g
      scheduling:
        - {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 1000  # the throughput of pd-ssd grows with its size
            diskType: zones/us-central1-a/diskTypes/pd-ssd
            sourceImage: *image
head_node_type: head

file_mounts: {~/fairdyn: .}
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
initialization_commands:  # some releases of the image come without Docker
  - >-
    command -v docker || (sudo apt-get update && sudo apt-get install -y docker.io nvidia-container-toolkit
    && sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker)
  - sudo usermod -aG docker $USER
setup_commands:
  - pip install ~/fairdyn

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379

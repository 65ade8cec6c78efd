# A Ray cluster for algoray on Google Cloud, with A100 nodes that come and go with the work.
# Fill in each CHANGE, then:
#   ray get-auth-token --generate
#   ray up gcp.yaml
#   ray dashboard gcp.yaml    # an SSH tunnel; the dashboard itself listens on loopback only
#   ray job submit --working-dir . -- algoray doctor --out gs://BUCKET/results
cluster_name: algoray
max_workers: 4
idle_timeout_minutes: 10

docker:
  image: CHANGE/algoray:latest  # built from the Dockerfile
  container_name: algoray
  run_options:
    - --ulimit nofile=65536:65536
    - --shm-size=64g  # NCCL and the loaders pass data through shared memory

# For a private image in Artifact Registry, let both service accounts read it, and add this line
# here and to the initialization_commands of `a100`, which take the place of these:
#   - gcloud auth configure-docker REGISTRY --quiet
initialization_commands: []

# Every node needs the token.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The head trains nothing, so that losing a GPU node never ends a sweep.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379

head_node_type: head

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: CHANGE

auth:
  ssh_user: ubuntu

available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            # The head prepares the data. Criteo needs its source, and a piece for each core.
            diskSizeGb: 1000
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            sourceImage: CHANGE  # a Deep Learning VM image with Docker
  a100:
    min_workers: 0
    max_workers: 4
    # Four A100s of 40 GB: the official machine's GPUs.
    resources: {CPU: 48, GPU: 4, "accelerator_type:A100": 1}
    # The image installs the driver at its first boot, and Docker must not start before that.
    initialization_commands:
      - timeout 900 bash -c 'until nvidia-smi; do sleep 10; done'
    node_config:
      machineType: a2-highgpu-4g
      metadata:
        items:
          - {key: install-nvidia-driver, value: "True"}
      scheduling:
        - onHostMaintenance: TERMINATE
      serviceAccounts:
        - email: CHANGE  # may read and write the bucket
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 2000
            # The default is a hard disk. The zone is the one above.
            diskType: zones/us-central1-a/diskTypes/pd-ssd
            sourceImage: CHANGE  # the same image

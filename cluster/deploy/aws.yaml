# A Ray cluster for algoray on AWS, with A100 nodes that come and go with the work.
# Fill in each CHANGE, then:
#   ray get-auth-token --generate
#   ray up aws.yaml
#   ray dashboard aws.yaml    # an SSH tunnel; the dashboard itself listens on loopback only
#   ray job submit --working-dir . -- algoray doctor --out s3://BUCKET/results
cluster_name: algoray
max_workers: 4
idle_timeout_minutes: 10

docker:
  image: CHANGE/algoray:latest  # built from the Dockerfile
  container_name: algoray
  run_options:
    - --ulimit nofile=65536:65536
    - --shm-size=64g  # NCCL and the loaders pass data through shared memory

# For a private image in ECR, let both roles read it (AmazonEC2ContainerRegistryReadOnly), and use:
#   - aws ecr get-login-password --region us-east-1 | docker login -u AWS --password-stdin REGISTRY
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
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: CHANGE  # a Deep Learning Base AMI (Ubuntu) of the region
      # Ray's default role for a head cannot start workers that have a profile of their own. This
      # one needs AmazonEC2FullAccess, the bucket, and iam:PassRole on the workers' role:
      #   {"Effect": "Allow", "Action": "iam:PassRole", "Resource": "arn:aws:iam::ACCOUNT:role/WORKERS"}
      IamInstanceProfile: {Name: CHANGE}
      BlockDeviceMappings:
        # The head prepares the data. Criteo needs its source, and a piece for each core.
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3}}
  a100:
    min_workers: 0
    max_workers: 4
    # Eight A100s of 40 GB: two trials a node.
    resources: {CPU: 96, GPU: 8, "accelerator_type:A100": 1}
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: CHANGE  # the same image
      IamInstanceProfile: {Name: CHANGE}  # may read and write the bucket
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 2000, VolumeType: gp3, Throughput: 1000, Iops: 16000}}

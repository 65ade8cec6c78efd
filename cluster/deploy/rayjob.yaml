# A sweep as a KubeRay job, on A100 pods that come and go with the work. Fill in each CHANGE, then:
#   kubectl apply -f rayjob.yaml
# It needs KubeRay 1.5.1 or later, which makes the token. There is no ingress: the dashboard is
# reached only inside the Kubernetes cluster, with that token.
# For a private image, make a secret with `kubectl create secret docker-registry NAME ...`. Name it
# under both imagePullSecrets below, and under that of the namespace's default service account, with
# which the pod that submits the job runs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: algoray
spec:
  # With --resume, a job that Kubernetes starts again carries on.
  entrypoint: >-
    algoray sweep all --submission nadamw --resume
    --gpus-per-node 4 --accelerator A100
    --data-dir s3://CHANGE/data --out s3://CHANGE/results --local-cache /scratch
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      enableIngress: false
      rayStartParams:
        num-cpus: "0"
        # On a GPU node the image sees all the cards, and Ray would offer them as the head's.
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          imagePullSecrets: []  # [{name: NAME}]
          containers:
            - name: head
              image: CHANGE/algoray:latest
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: a100
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          resources: '"{\"accelerator_type:A100\": 1}"'
        template:
          spec:
            imagePullSecrets: []  # [{name: NAME}]
            # Time for a checkpoint when a pod is told to go.
            terminationGracePeriodSeconds: 150
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-A100-SXM4-40GB  # CHANGE to your nodes' label
            containers:
              - name: worker
                image: CHANGE/algoray:latest
                env:
                  # Else Ray ends its workers after 30 s, whatever the grace period above.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "140"}
                resources:
                  # Without a request for its data, the pod may be evicted for filling the disk.
                  requests: {ephemeral-storage: 1500Gi}
                  limits: {cpu: "44", memory: 240Gi, nvidia.com/gpu: 4}
                volumeMounts:
                  - {name: scratch, mountPath: /scratch}
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - {name: scratch, emptyDir: {}}
              - {name: shared-memory, emptyDir: {medium: Memory}}

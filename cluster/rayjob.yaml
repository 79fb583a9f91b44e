# The whole sweep as a KubeRay job (KubeRay 1.6 or later). See docs/cloud.md.
# After filling in each CHANGE-ME:
#   fairdyn plan jobs/pythia-all.toml --cluster cluster/rayjob.yaml
#   kubectl apply -f cluster/rayjob.yaml
# The node selectors are those of Karpenter on EKS. Comments give GKE's.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fairdyn
spec:
  entrypoint: fairdyn run /home/ray/jobs/pythia-all.toml --out s3://CHANGE-ME/pythia-all
  backoffLimit: 3  # a lost head ends the job, and each retry resumes from the bucket
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 180}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          annotations: {karpenter.sh/do-not-disrupt: "true", cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          # Losing the head ends the job. On GKE: cloud.google.com/gke-provisioning: standard
          nodeSelector: {karpenter.sh/capacity-type: on-demand}
          containers:
            - name: head
              image: CHANGE-ME
              envFrom:
                - secretRef: {name: fairdyn}  # HF_TOKEN and the bucket's keys; only the head needs them
              resources:
                requests: {cpu: "2", memory: 12Gi}
                limits: {memory: 12Gi}
    workerGroupSpecs:
      - groupName: spot-gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          resources: '"{\"accelerator_type:L40S\": 1}"'  # the GPU type of the nodeSelector below
        template:
          spec:
            nodeSelector:
              karpenter.sh/capacity-type: spot  # on GKE: cloud.google.com/gke-spot: "true"
              karpenter.k8s.aws/instance-gpu-name: l40s  # on GKE: cloud.google.com/gke-accelerator: nvidia-tesla-a100
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: CHANGE-ME
                # A pod stays Pending unless its node has this much disk beside the image: give nodes 300 GB.
                resources:
                  limits: {cpu: "6", memory: 52Gi, nvidia.com/gpu: 1, ephemeral-storage: 180Gi}

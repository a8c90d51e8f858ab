# Eight GPUs under KubeRay 1.6 or later. Build the image from ./Dockerfile and name it below, then:
#
#   kubectl create secret generic lockstep --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f configs/kuberay/lockstep.yaml
#
# This file has never been applied to a cluster.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lockstep
spec:
  # In the foreground, so that KubeRay sees a failure and starts a fresh cluster.
  entrypoint: >-
    lockstep serve --config /opt/lockstep/configs/serve.yaml --address auto
    --host 0.0.0.0 --device cuda --tensor-parallel-size 2 --replicas 4
  backoffLimit: 100
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # the image's
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        metadata:
          labels:
            lockstep/doors: lockstep
        spec:
          containers:
            - name: ray-head
              image: &image registry.example/lockstep
              env:
                - name: LOCKSTEP_API_KEY
                  valueFrom:
                    secretKeyRef: {name: lockstep, key: api-key}
              resources:
                requests: &head {cpu: "6", memory: 24Gi}
                limits: *head
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                resources:
                  requests: &worker {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}
                  limits: *worker
---
# The doors are on the head, where the job runs. Only this Kubernetes cluster can reach them.
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  type: ClusterIP
  selector:
    lockstep/doors: lockstep
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}

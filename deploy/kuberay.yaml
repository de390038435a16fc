# A site on Kubernetes, for KubeRay 1.6 or later. Build deploy/Dockerfile, and name your image below.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: clearline-site # site.toml, its bundles and the ledger: a block device, never a network share
spec:
  accessModes: [ReadWriteOncePod]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: clearline
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: "2.61.0"
  authOptions: { mode: token }
  headGroupSpec:
    rayStartParams: { num-cpus: "0" } # no cell here
    template:
      spec:
        terminationGracePeriodSeconds: 60
        securityContext: &user { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
        containers:
          - name: head
            image: &image registry.example/clearline:0.1.0
            command: [bash, -c]
            # The site is the pod's main process: SIGTERM drains it, and a failure restarts the pod.
            args:
              - |
                eval "$KUBERAY_GEN_RAY_START_CMD" &
                until ray health-check --address 127.0.0.1:6379; do sleep 1; done
                exec clearline run --address 127.0.0.1:6379
            # KubeRay's own probes may need wget, which the image lacks.
            livenessProbe: &probe
              tcpSocket: { port: 52365 } # Ray's agent, which ends with its node
              initialDelaySeconds: 30
              failureThreshold: 12
            readinessProbe: *probe
            resources:
              requests: { cpu: "2", memory: 4Gi }
              limits: { memory: 4Gi }
            volumeMounts:
              - { name: site, mountPath: /site }
        volumes:
          - name: site
            persistentVolumeClaim: { claimName: clearline-site }
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          securityContext: *user
          containers:
            - name: worker
              image: *image
              command: [bash, -c]
              args: ['eval "$KUBERAY_GEN_RAY_START_CMD"']
              livenessProbe: *probe
              readinessProbe: *probe
              resources:
                limits: { cpu: "8", memory: 16Gi, nvidia.com/gpu: "1" }

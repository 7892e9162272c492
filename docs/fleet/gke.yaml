# Three servers of Kimi Linear, each on one host of eight v5e chips, behind smg. See ../fleet.md.
# This has NOT been run on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata: {name: k3jax}
spec:
  replicas: 3
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}  # An update needs no spare chips.
  selector: {matchLabels: {app: k3jax}}
  template:
    metadata: {labels: {app: k3jax}}
    spec:
      terminationGracePeriodSeconds: 330  # Longer than --drain_seconds.
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 2x4
      containers:
        - name: server
          image: YOUR_IMAGE
          command: [k3jax, serve, --model=gs://my-bucket/kimi-linear, --name=k3, --host=0.0.0.0, --port=8000, --drain_seconds=300]
          env:
            - {name: K3JAX_API_KEY, valueFrom: {secretKeyRef: {name: k3jax, key: api-key}}}
          ports: [{containerPort: 8000}]
          resources: {limits: {google.com/tpu: 8}}
          # The port opens once the weights are loaded and the programs compiled.
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 20, timeoutSeconds: 10}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: smg}
spec:
  replicas: 1  # A second router would not know where the first has sent each conversation.
  selector: {matchLabels: {app: smg}}
  template:
    metadata: {labels: {app: smg}}
    spec:
      serviceAccountName: smg
      containers:
        - name: router
          image: YOUR_IMAGE
          command:
            - smg
            - launch
            - --policy=cache_aware
            - --cache-threshold=0.02
            - --worker-warmup-secs=0
            - --model-alias=kimi=k3
            - --disable-tokenizer-autoload
            - --service-discovery
            - --selector=app=k3jax
            - --service-discovery-port=8000
            - --service-discovery-namespace=$(NAMESPACE)
            - --api-key=$(K3JAX_API_KEY)
          env:
            - {name: K3JAX_API_KEY, valueFrom: {secretKeyRef: {name: k3jax, key: api-key}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports: [{containerPort: 30000}]
          readinessProbe: {httpGet: {path: /readiness, port: 30000}}
---
apiVersion: v1
kind: Service
metadata: {name: k3jax}
spec:
  selector: {app: smg}
  ports: [{port: 80, targetPort: 30000}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: smg}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: smg}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: smg}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: smg}
subjects: [{kind: ServiceAccount, name: smg}]

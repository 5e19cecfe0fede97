# safefetch serve as replicas. docs/service-kubernetes.md says how to apply and adapt this.
apiVersion: v1
kind: Namespace
metadata:
  name: sandbox
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: apps/v1
kind: StatefulSet  # for the numbered names by which the replicas find each other
metadata: {name: sandbox, namespace: sandbox}
spec:
  replicas: 2
  serviceName: sandbox-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: sandbox}
  template:
    metadata:
      labels: {app: sandbox}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 320
      # The container is privileged, so it runs only on nodes that are set aside for it.
      nodeSelector: {dedicated: sandbox}
      tolerations:
        - {key: dedicated, value: sandbox, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: sandbox}
      containers:
        - name: service
          image: registry.example.com/safefetch-service:0.1.0
          args:
            - --listen=0.0.0.0:8194
            - --token-file=/run/safefetch/token
            - --replica=$(REPLICA)
            - --replica-url=http://sandbox-{replica}.sandbox-peers.sandbox.svc:8194
            - --max-sandboxes=20
            - --memory-bytes=1073741824
            - --disk-bytes=268435456
            - --preload=pandas
            - --preload=matplotlib.pyplot
            - --drain-seconds=300
            - --drain-idle-seconds=60
            - --cgroup=self
          env:
            - name: REPLICA
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          ports:
            - {name: http, containerPort: 8194}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 28Gi}  # every sandbox at its quota with an upload, and the service
          securityContext:
            privileged: true  # for user namespaces, an unmasked /proc and a writable cgroup
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: token, mountPath: /run/safefetch, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: sandbox-token, defaultMode: 256}  # 0400
---
apiVersion: v1
kind: Service  # what applications use; any replica passes a request on to the right one
metadata: {name: sandbox, namespace: sandbox}
spec:
  selector: {app: sandbox}
  ports:
    - {name: http, port: 8194}
---
apiVersion: v1
kind: Service
metadata: {name: sandbox-peers, namespace: sandbox}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a draining replica still serves the sandboxes that it holds
  selector: {app: sandbox}
  ports:
    - {name: http, port: 8194}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: sandbox, namespace: sandbox}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: sandbox}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: default-deny, namespace: sandbox}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: callers-and-peers, namespace: sandbox}
spec:
  podSelector:
    matchLabels: {app: sandbox}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: sandbox}
        - namespaceSelector:
            matchLabels: {sandbox-caller: "true"}
      ports:
        - {port: 8194, protocol: TCP}
  egress:
    - to:
        - podSelector:
            matchLabels: {app: sandbox}
      ports:
        - {port: 8194, protocol: TCP}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}

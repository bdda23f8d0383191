# Made from config/chart/templates/daemon.yaml by `python -m scripts.render_chart`.
# Needs the Secret berthd-tls, for the names berthd.kube-system.svc and berthd-replicas.kube-system.svc.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: berthd, namespace: "kube-system"}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berthd}
---
# It has no rights in Kubernetes. berthd's policy lets its tokens read.
apiVersion: v1
kind: ServiceAccount
metadata: {name: berthd-reader, namespace: "kube-system"}
automountServiceAccountToken: false
---
# To learn which node an agent's token belongs to. A review stores nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: berthd-review}
rules:
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: berthd-review}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berthd-review}
subjects: [{kind: ServiceAccount, name: berthd, namespace: "kube-system"}]
---
# Any ready replica: for the webhook.
apiVersion: v1
kind: Service
metadata:
  name: berthd
  namespace: "kube-system"
  labels: {app.kubernetes.io/name: berthd}
spec:
  selector: {app.kubernetes.io/name: berthd}
  ports:
  - {name: https, port: 8714, targetPort: https}
---
# Every replica: agents report to each address, so that a standby has current reports when it takes over.
apiVersion: v1
kind: Service
metadata: {name: berthd-replicas, namespace: "kube-system"}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: berthd}
  ports:
  - {name: https, port: 8714, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: berthd, namespace: "kube-system"}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berthd}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berthd}
    spec:
      schedulerName: default-scheduler  # berthd cannot place itself
      serviceAccountName: berthd
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: DoNotSchedule
        nodeTaintsPolicy: Honor
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels: {app.kubernetes.io/name: berthd}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: berthd
        image: berthd:0.1.0
        args: [serve, --config, /etc/berthd/berthd.toml, --log-format, json]
        ports:
        - {name: https, containerPort: 8714}
        startupProbe:
          httpGet: {path: /healthz, port: https, scheme: HTTPS}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 24
        livenessProbe:
          httpGet: {path: /healthz, port: https, scheme: HTTPS}
          timeoutSeconds: 10
          failureThreshold: 6
        readinessProbe:
          httpGet: {path: /readyz, port: https, scheme: HTTPS}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests:
            cpu: 500m
            memory: 512Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: policy, mountPath: /etc/berthd, readOnly: true}
        - {name: tls, mountPath: /run/berthd/tls, readOnly: true}
        - {name: tmp, mountPath: /tmp}
      volumes:
      - {name: policy, configMap: {name: "berthd-policy"}}
      - {name: tls, secret: {secretName: "berthd-tls", defaultMode: 0440}}
      - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 16Mi}}

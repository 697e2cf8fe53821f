image:
  # Build deploy/Dockerfile, and push it to a registry of your own.
  repository: ""
  # The image's tag; the chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The image's templates that each node imports. To have one ready before a node serves, add --prepare=NAME to extraArgs.
templates: [base, code-interpreter-v1]

# The name of a Secret that you create. Its entries become environment variables: SANDBOXD_SHARED_KEY,
# SANDBOXD_API_KEY, and the object store's AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY unless the service account
# has a role.
# Keep a copy of the shared key: nothing that the cluster has stored can be read without it.
secret: sandboxd

store:
  # The object store, as s3://BUCKET[/PREFIX]. Each cluster needs a prefix of its own.
  url: ""
  # The object store's URL, if it is not Amazon S3.
  endpoint: ""
  region: us-east-1

kvm:
  # The resource name of a device plugin that provides /dev/kvm. Without a plugin, the pod is privileged.
  resource: ""

# A directory on each node, for running sandboxes' writes and local copies of snapshot layers. Put it on a fast disk.
hostPath: /var/lib/sandboxd

volumes:
  # The name of a ReadWriteMany claim that you create, for tenants' volumes. Without it, volumes are refused.
  claim: ""

# How long a node may fail to renew its lease before other nodes take its sandboxes.
leaseSeconds: 20
# How long a pod that is told to stop may take to move its sandboxes to other nodes.
drainSeconds: 900

# More options of `sandboxd serve`, such as --default-egress=public or --max-memory=65536.
extraArgs: []
# More volumes of the pod, and where the daemon sees them: for the file of --ceiling, for instance.
extraVolumes: []
extraVolumeMounts: []

# What the daemon keeps free. Keep both above the kubelet's thresholds, so that the daemon acts before the kubelet
# evicts: by default those are 100Mi of memory, 10% of the node's disk and 15% of the disk for images.
reserve:
  # In MiB. Below half of this, the daemon suspends sandboxes.
  memory: 1024
  # In MiB, or a share of hostPath's disk.
  disk: 20%

service:
  type: ClusterIP
  port: 7070
  annotations: {}
ingress:
  # The name of the API and the console. Without it there is no Ingress.
  host: ""
  # Sandboxes' ports are served at PORT-ID.DOMAIN: by default below `host`. A domain of their own keeps guests' pages
  # from setting cookies for your other sites.
  portDomain: ""
  className: ""
  # The controller must pass on Host and WebSockets, allow large bodies and long calls, and not buffer.
  annotations: {}
  # A Secret of type kubernetes.io/tls, for `host` and for *.DOMAIN.
  tlsSecret: ""
# A Secret of type kubernetes.io/tls, with which the pods serve HTTPS. A renewed certificate needs no restart.
tlsSecret: ""
# Whether each pod's primary address is IPv6.
ipv6: false

serviceAccount:
  annotations: {}
# Guests count as the pod's. Request what they will use, so that other pods are not scheduled into it. The daemon keeps
# reserve.memory free below a memory limit too.
resources:
  requests: {cpu: "1", memory: 2Gi}
# The kubelet evicts no pod of this class, and an eviction would end every VM on the node.
priorityClassName: system-node-critical
nodeSelector: {}
tolerations: []

image:
  # Build deploy/Dockerfile, and push it to a registry of your own.
  repository: ""
  # The image's tag; the chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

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

service:
  type: ClusterIP
  port: 7070
  annotations: {}
# A Secret of type kubernetes.io/tls, with which the API is served over HTTPS.
tlsSecret: ""
# Whether each pod's primary address is IPv6.
ipv6: false

serviceAccount:
  annotations: {}
# Guests' memory counts as the pod's. If you set a memory limit, set --max-memory below that limit.
resources: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []

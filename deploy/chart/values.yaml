image:
  # Build deploy/Dockerfile, and push it to a registry of your own.
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret that you make, whose entries become variables: SANDBOXD_SHARED_KEY, SANDBOXD_API_KEY, and the store's
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY unless the service account has a role.
# Keep a copy of the shared key: nothing that the cluster has stored can be read without it.
secret: sandboxd

store:
  # s3://BUCKET[/PREFIX]. A prefix serves one cluster.
  url: ""
  # The server, if it is not Amazon's.
  endpoint: ""
  region: us-east-1

kvm:
  # The resource of a device plugin that hands out /dev/kvm. Without one, the pod is privileged.
  resource: ""

# On each node, for running sandboxes' writes and local copies of layers. It should be a fast disk.
hostPath: /var/lib/sandboxd

# How long a node may be silent before its sandboxes go to others.
leaseSeconds: 20
# How long a pod that is told to stop has to move its sandboxes.
drainSeconds: 900

# More options of `sandboxd serve`, such as --default-egress=public or --max-memory=65536.
extraArgs: []

service:
  type: ClusterIP
  port: 7070
  annotations: {}
# A Secret of type kubernetes.io/tls, with which the API is served over HTTPS.
tlsSecret: ""
# Whether pods' first addresses are IPv6.
ipv6: false

serviceAccount:
  annotations: {}
# Guests' memory counts as the pod's. With a limit, set --max-memory below it.
resources: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []

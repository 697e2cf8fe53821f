# For Kind on a Linux host with /dev/kvm, after `kind load docker-image sandboxd:local`.
image:
  repository: sandboxd
  tag: local
  pullPolicy: Never
# An S3 server of your own, in the same namespace.
store:
  url: s3://sandboxd
  endpoint: http://s3:8333
# Kind's nodes share one host's memory.
extraArgs: [--max-memory=4096]

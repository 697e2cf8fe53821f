# For an EKS node group with KVM, such as one of *.metal instances, that is labelled and tainted sandboxd=true.
# Replace the image, the bucket, the region and the role.
image:
  repository: registry.example.com/sandboxd
store:
  url: s3://example-sandboxd/production
  region: us-east-1
serviceAccount:
  annotations:
    # The role needs s3:ListBucket, GetObject, PutObject, DeleteObject and AbortMultipartUpload on the prefix.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/sandboxd
nodeSelector:
  sandboxd: "true"
tolerations:
  - {key: sandboxd, operator: Equal, value: "true", effect: NoSchedule}

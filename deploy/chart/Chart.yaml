apiVersion: v2
name: sandboxd
description: KVM microVM sandboxes for AI agents' code, with one daemon on each node
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"

#!/bin/sh
# Starts the Docker engine of the `docker` template.
set -eu
chmod 755 /opt/docker/bin/runc
# /run is on the disk, so a reboot finds the process IDs of the last boot there.
rm -rf /run/containerd /run/docker /run/docker.pid
# Asking for an interface with a module's name loads that module, where dockerd would run modprobe.
ip link show br_netfilter 2>/dev/null || true
# Commands are frozen before a snapshot by their cgroup, so the containers go below it too.
PATH=/opt/docker/bin:$PATH exec dockerd --cgroup-parent=/workload/docker >/var/log/docker.log 2>&1

#!/bin/bash
# Runs in the guest. Each line from the host is a base64 command. The response is its exit status
# and its output in base64. Nothing is written to the disk, which may be full.
until [ -e /dev/virtio-ports/shell ]; do sleep 0.2; done
exec 3<>/dev/virtio-ports/shell
echo ready >&3
while read -r line <&3; do
  output=$(bash -ec "$(echo "$line" | base64 -d)" 2>&1 </dev/null 3>&-)
  status=$?
  echo "$status $(printf %s "$output" | base64 -w0)" >&3
done

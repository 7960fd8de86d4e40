#!/bin/sh
# node.sh NAME ADDRESS POD_RANGE: process 1 of a node's own mounts and process ids, run in its folder.
set -eu
[ $$ = 1 ] || { echo "This would change the machine's own mounts. Use tests.testbed.node." >&2; exit 2; }

# The kubelet, containerd and CNI write under these, whatever they are told.
mount -t tmpfs tmpfs /run
mount --bind lib /var/lib
mount --bind log /var/log

# The kubelet sets these for the whole machine unless it finds them so. It gets files of its own.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  stand_in=$(mktemp -p /run)
  echo "${setting#*=}" >"$stand_in"
  mount --bind "$stand_in" "/proc/sys/${setting%=*}"
done

# So that nothing can leave the caller's cgroups, or change them.
findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET | xargs -r -n 1 mount -o remount,bind,ro
mount --make-rshared /

containerd --config containerd.toml >logs/containerd.log 2>&1 &
ctr --connect-timeout 60s --namespace k8s.io images import images.tar
coredns -conf Corefile >logs/coredns.log 2>&1 &
# With these at 0, kube-proxy leaves the machine's connection tracking as it is.
kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override "$1" --cluster-cidr "$3" --oom-score-adj 0 \
  --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
  >logs/kube-proxy.log 2>&1 &
kubelet --config kubelet.json --kubeconfig "$KUBECONFIG" --hostname-override "$1" --node-ip "$2" &
wait $!

# Starts the control plane and the node, in a network namespace with one tap link between them.

make_network() {
  ip netns add "$namespace"
  inside ip link set lo up
  inside ip tuntap add tap0 mode tap
  inside ip address add "$host_ip/24" dev tap0
  inside ip link set tap0 up
  inside ip route add 10.77.1.0/24 via "$guest_ip" # pods
  # One connection is shared, since a handshake is slow under emulation.
  cat >"$run/ssh_config" <<END
Host $node
  HostName $guest_ip
  User root
  IdentityFile $run/ssh-key
  IdentitiesOnly yes
  BatchMode yes
  LogLevel ERROR
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  ConnectTimeout 60
  ServerAliveInterval 30
  ServerAliveCountMax 10
  ControlMaster auto
  ControlPath $run/ssh.sock
  ControlPersist yes
END
}

# An empty control plane, with kubeadm's certificates and roles.
start_control_plane() {
  local files=$run/kubernetes pki=$run/kubernetes/pki
  say "starting the control plane"
  mkdir "$files"
  cat >"$run/kubeadm.yaml" <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $host_ip, bindPort: 6443}
nodeRegistration: {name: $node, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $("$kube/kubeadm" version -o short)
controlPlaneEndpoint: $host_ip:6443
certificatesDir: $pki
networking: {serviceSubnet: 10.77.2.0/24}
END
  inside kubeadm init phase certs all --config "$run/kubeadm.yaml" >>"$run/kubeadm.log" 2>&1
  inside kubeadm init phase kubeconfig all --config "$run/kubeadm.yaml" --kubeconfig-dir "$files" >>"$run/kubeadm.log" 2>&1

  start etcd etcd --data-dir "$run/etcd" --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  # With aggregator routing it calls webhooks at their pods' addresses, so the lab needs no kube-proxy.
  start apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$host_ip" \
    --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" --client-ca-file "$pki/ca.crt" \
    --kubelet-client-certificate "$pki/apiserver-kubelet-client.crt" --kubelet-client-key "$pki/apiserver-kubelet-client.key" \
    --kubelet-preferred-address-types InternalIP --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction \
    --service-account-issuer https://kubernetes.default.svc.cluster.local --service-account-key-file "$pki/sa.pub" \
    --service-account-signing-key-file "$pki/sa.key" --service-cluster-ip-range 10.77.2.0/24 --allow-privileged \
    --enable-aggregator-routing
  wait_for 300 inside kubectl --kubeconfig "$files/super-admin.conf" get --raw /readyz
  inside kubectl --kubeconfig "$files/super-admin.conf" create clusterrolebinding kubeadm:cluster-admins \
    --clusterrole cluster-admin --group kubeadm:cluster-admins >/dev/null
  # What `kubeadm init` leaves in a cluster, and `kubeadm kubeconfig user` reads.
  sed -e '1,/^---$/d' -e "s|$pki|/etc/kubernetes/pki|" "$run/kubeadm.yaml" |
    inside kubectl -n kube-system create configmap kubeadm-config --from-file ClusterConfiguration=/dev/stdin >/dev/null
  start controllers kube-controller-manager --kubeconfig "$files/controller-manager.conf" --leader-elect=false \
    --use-service-account-credentials --service-account-private-key-file "$pki/sa.key" --root-ca-file "$pki/ca.crt" \
    --node-monitor-grace-period 30m --secure-port 0
  start scheduler kube-scheduler --kubeconfig "$files/scheduler.conf" --leader-elect=false --secure-port 0
}

# Two NUMA zones, each of 2 cores, 4 threads and 3 GiB. Software emulation only.
start_node() {
  say "booting the node"
  start guest qemu-system-x86_64 -accel tcg,thread=multi -machine q35 -cpu Westmere -nodefaults -display none \
    -smp 8,sockets=2,cores=2,threads=2 -m 6G \
    -object memory-backend-ram,id=m0,size=3G -numa node,nodeid=0,cpus=0-3,memdev=m0 \
    -object memory-backend-ram,id=m1,size=3G -numa node,nodeid=1,cpus=4-7,memdev=m1 \
    -kernel "$run/vmlinuz" -initrd "$run/initrd" -serial "file:$run/console.log" \
    -append 'root=/dev/vda rw console=ttyS0 net.ifnames=0 mitigations=off nowatchdog tsc=reliable no_timer_check apparmor=0 audit=0 quiet' \
    -drive "file=$run/disk.img,format=raw,if=virtio,cache=unsafe" -device virtio-rng-pci \
    -netdev tap,id=net,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=net,romfile=
  wait_for 900 guest systemctl is-active containerd
  # The node also plays a control node, so it gets the authority's key and admin.conf.
  tar -C "$run" -c kubernetes/pki kubernetes/admin.conf kubernetes/kubelet.conf | guest tar -C /etc -xm
  guest "date -s @$(date +%s.%N) >/dev/null && install -D /etc/kubernetes/admin.conf .kube/config"
  guest 'for image in images/*.tar; do ctr -n k8s.io images import $image; done; systemctl start kubelet' >/dev/null
  wait_for 900 inside kubectl wait --for condition=Ready "node/$node"
}

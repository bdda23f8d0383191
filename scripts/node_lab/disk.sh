# Makes the node's disk: Debian, containerd, the kubelet, two small images, and berthd as scripts/install leaves it.
tree=$cache/node

make_disk() {
  debian_tree "$tree" apt "systemd systemd-sysv udev dbus kmod linux-image-cloud-amd64 openssh-server iproute2 iptables \
conntrack procps mount util-linux curl openssl ca-certificates containerd crun containernetworking-plugins dnsmasq-base \
python3 python3-venv"
  say "making the disk"
  cp -r "$lab_files/guest/." "$tree/"
  rm -f "$tree/etc/resolv.conf" && : >"$tree/etc/resolv.conf"
  ssh-keygen -q -t ed25519 -N '' -C lab -f "$run/ssh-key"
  command install -D -m 600 "$run/ssh-key.pub" "$tree/root/.ssh/authorized_keys"
  cp -u "$kube/kubelet" "$kube/kubeadm" "$kube/kubectl" "$tree/usr/bin/"
  systemctl -q --root "$tree" enable systemd-networkd kubelet lab-quota
  systemctl -q --root "$tree" mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service serial-getty@ttyS0.service
  make_busybox_images
  install_releases
  cp "$tree"/boot/vmlinuz-* "$run/vmlinuz"
  cp "$tree"/boot/initrd.img-* "$run/initrd"
  mke2fs -q -t ext4 -d "$tree" "$run/disk.img" 12G >/dev/null
}

# The node has the checkout in /root/berthd, and the release in /root/released for the test of the upgrade.
install_releases() {
  if [ "$(cat "$tree/root/released/commit" 2>/dev/null)" != "$released" ]; then
    rm -rf "$tree/root/released" "$tree/opt/berthd" && mkdir -p "$tree/root/released"
    git -C "$root" archive "$released" | tar -C "$tree/root/released" -x
    install_from /root/released
    readlink "$tree/opt/berthd/bin/berthd" >"$tree/root/released/program"
    echo "$released" >"$tree/root/released/commit"
  fi
  # scripts/install keeps the release that it replaces, and deletes older ones.
  ln -sf "$(cat "$tree/root/released/program")" "$tree/opt/berthd/bin/berthd"
  rm -rf "$tree/root/berthd" "$tree/etc/berthd" && mkdir "$tree/root/berthd"
  tar -C "$root" -c --exclude __pycache__ pyproject.toml README.md LICENSE config daemon docs scripts systemd |
    tar -C "$tree/root/berthd" -x
  install_from /root/berthd
}

# Runs the offline install of docs/install.md in the node's tree, at this machine's speed.
install_from() {
  "$root/.venv/bin/python" -m pip download --quiet --disable-pip-version-check --python-version 3.11 --only-binary :all: \
    --dest "$tree/root/wheels" hatchling -r <(list_dependencies "$tree$1/pyproject.toml")
  (cd "$tree$1" && "$root/.venv/bin/python" -m hatchling build -t wheel >/dev/null 2>&1)
  chroot "$tree" env -i PATH=/usr/sbin:/usr/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/root/wheels \
    sh -c "$1/scripts/install --from $1/dist/berthd-*.whl" >/dev/null
}

list_dependencies() {
  "$root/.venv/bin/python" -c \
    'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' <"$1"
}

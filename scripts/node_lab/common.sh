# What the parts of scripts/lab share: names, addresses, and ways to run a command in the lab.
cache=${BERTHD_LAB_CACHE:-/var/cache/berthd-lab}  # outlives `down`
run=$cache/run                                    # everything of a running lab
lab_files=$root/scripts/node_lab
kube=$root/.tools/kube/bin
namespace=${cache##*/}                            # so another cache gives a second lab
host_ip=10.77.0.1 guest_ip=10.77.0.2 node=node1
released=4c220d4 # the release that the upgrade starts from

say() { echo "lab: $*" >&2; }
fail() { say "$*" && exit 1; }

# inside COMMAND: runs it in the lab's network namespace, which has no route out.
inside() {
  ip netns exec "$namespace" env -u http_proxy -u https_proxy -u HTTP_PROXY -u HTTPS_PROXY \
    PATH="$kube:$PATH" KUBECONFIG="$run/kubernetes/admin.conf" KUBECACHEDIR="$run/kube-cache" "$@"
}

# guest COMMAND: runs it on the node, as root.
guest() { inside ssh -F "$run/ssh_config" "$node" "$@"; }

# start NAME COMMAND: runs it in the namespace, in the background, with NAME.log and NAME.pid in $run.
start() {
  local name=$1
  shift
  inside setsid -f sh -c 'echo $$ >"$0"; exec "$@"' "$run/$name.pid" "$@" </dev/null >>"$run/$name.log" 2>&1
}

# stop NAME: ends what `start` began, unless its process id has since gone to something outside the lab.
stop() {
  local pid
  pid=$(cat "$run/$1.pid" 2>/dev/null) || return 0
  is_in_lab "$pid" || return 0
  kill -9 "$pid" # nothing that it would save is kept
  wait_for 60 has_left_lab "$pid"
}
is_in_lab() { [ "$(ip netns identify "$1" 2>/dev/null)" = "$namespace" ]; }
has_left_lab() { ! is_in_lab "$1"; }

# wait_for SECONDS COMMAND: tries it until it succeeds.
wait_for() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "gave up waiting for: $*"
    sleep 2
  done
}

# debian_tree DIRECTORY VARIANT PACKAGES: makes a Debian 12 tree, unless the cache has one of these packages.
debian_tree() {
  [ "$(cat "$1.packages" 2>/dev/null)" != "$3" ] || return 0
  say "making $1 from Debian's packages"
  rm -rf --one-file-system "$1" "$1.packages"
  unshare --mount mmdebstrap --quiet --variant="$2" --include="$3" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    bookworm "$1" "${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)}"
  echo "$3" >"$1.packages"
}

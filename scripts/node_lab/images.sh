# Makes container images with buildah, which needs no engine. Its store is in $run, and it gets no network.

builder() {
  unshare --mount --net env BUILDAH_ISOLATION=chroot \
    buildah --root "$run/images" --runroot "$run/images-state" --storage-driver vfs "$@"
}

# image_from_tree TREE NAME SETTING...: the settings are those of `buildah config`.
image_from_tree() {
  local container
  container=$(builder from scratch)
  builder copy --quiet "$container" "$1" / >/dev/null
  builder config "${@:3}" "$container"
  builder commit --quiet --rm "$container" "$2" >/dev/null
}

# export_image NAME FILE: uncompressed, since the node is slow to inflate.
export_image() {
  rm -f "$2"
  builder push --quiet "$1" "docker-archive:$2:$1"
}

make_busybox_images() {
  local files=$run/busybox name
  mkdir -p "$files/bin" "$files/tmp" "$tree/root/images"
  cp /bin/busybox "$files/bin/"
  for name in $(/bin/busybox --list); do [ -e "$files/bin/$name" ] || ln -s busybox "$files/bin/$name"; done
  image_from_tree "$files" lab.invalid/pause:1 --entrypoint '["/bin/sleep", "inf"]'
  image_from_tree "$files" lab.invalid/busybox:1 --env PATH=/bin --cmd sh
  export_image lab.invalid/pause:1 "$tree/root/images/pause.tar"
  export_image lab.invalid/busybox:1 "$tree/root/images/busybox.tar"
}

# This is part of `up`, since the tests run where no mirror can be reached.
make_python_base() { debian_tree "$cache/python" essential "python3-venv python-is-python3 libstdc++6"; }

# Builds config/deploy/Containerfile on that base, whose pip finds the node's wheels and no index.
make_berthd_image() {
  [ ! -e "$run/berthd.tar" ] || return 0
  image_from_tree "$cache/python" localhost/python:lab --env PATH=/usr/sbin:/usr/bin \
    --env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/mnt
  builder build --quiet --pull-never --build-arg BASE=localhost/python:lab --volume "$tree/root/wheels:/mnt:ro" \
    -f "$tree/root/berthd/config/deploy/Containerfile" -t registry.example/berthd:0.1.0 "$tree/root/berthd" >/dev/null
  export_image registry.example/berthd:0.1.0 "$run/berthd.tar"
}

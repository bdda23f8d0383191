"""Reads the disks that a pod or a PersistentVolume names by one of Kubernetes' old in-tree volume types."""

from msgspec import Struct, field

from berthd.model.formats.wire import Wire

MIGRATED_DRIVERS = {
    "kubernetes.io/aws-ebs": "ebs.csi.aws.com",
    "kubernetes.io/azure-disk": "disk.csi.azure.com",
    "kubernetes.io/cinder": "cinder.csi.openstack.org",
    "kubernetes.io/gce-pd": "pd.csi.storage.gke.io",
    "kubernetes.io/portworx-volume": "pxd.portworx.com",
}
"""From an in-tree plugin to the CSI driver that now does its work, and whose attach limit therefore applies."""


class Disk(Struct, frozen=True, gc=False):
    plugin: str
    name: str
    shareable: bool
    """Two pods on one node may name the disk only if it is shareable for both."""
    monitors: tuple[str, ...] = ()
    """Ceph's; equal names in different clusters are different disks."""

    def collides_with(self, other: "Disk") -> bool:
        same_cluster = not self.monitors or not set(self.monitors).isdisjoint(other.monitors)
        same = (self.plugin, self.name) == (other.plugin, other.name) and same_cluster
        return same and not (self.shareable and other.shareable)


class _SourceJson(Wire):
    volume_id: str = field(default="", name="volumeID")
    disk_uri: str = field(default="", name="diskURI")
    pd_name: str = ""
    iqn: str = ""
    monitors: tuple[str, ...] = ()
    pool: str = "rbd"
    image: str = ""
    read_only: bool = False


class DiskSourcesJson(Wire):
    """The keys that a pod's volume and a PersistentVolume's spec have in common."""

    aws_elastic_block_store: _SourceJson | None = None
    azure_disk: _SourceJson | None = None
    cinder: _SourceJson | None = None
    gce_persistent_disk: _SourceJson | None = None
    portworx_volume: _SourceJson | None = None
    iscsi: _SourceJson | None = None
    rbd: _SourceJson | None = None

    def disk(self) -> Disk | None:
        if source := self.aws_elastic_block_store:
            return Disk("kubernetes.io/aws-ebs", source.volume_id.rpartition("/")[2], shareable=False)
        if source := self.azure_disk:
            return Disk("kubernetes.io/azure-disk", source.disk_uri, shareable=True)
        if source := self.cinder:
            return Disk("kubernetes.io/cinder", source.volume_id, shareable=True)
        if source := self.gce_persistent_disk:
            return Disk("kubernetes.io/gce-pd", source.pd_name, source.read_only)
        if source := self.portworx_volume:
            return Disk("kubernetes.io/portworx-volume", source.volume_id, shareable=True)
        if source := self.iscsi:
            return Disk("kubernetes.io/iscsi", source.iqn, source.read_only)
        if source := self.rbd:
            return Disk("kubernetes.io/rbd", f"{source.pool}/{source.image}", source.read_only, source.monitors)
        return None

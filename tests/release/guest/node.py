"""A node image for kind, from Debian's packages and conda-forge's Kubernetes.

Unlike kind's own, it has no storage provisioner, and its network plugin enforces no NetworkPolicy.
"""

import json

import yaml

from cognition_protocols.sandbox.conda import conda_tools
from tests.release.debian import build_debian_rootfs
from tests.release.guest.archives import Image, write_images, write_tar

IMAGE = "localhost/node:test"
SUITE = "trixie"
_KUBERNETES, _ETCD = "1.34.3", "3.5.16"
_PAUSE = "localhost/pause:test"
_CONTROL_PLANE = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
_PROGRAMS = (*_CONTROL_PLANE, "kube-proxy")

# A single node needs no leader election, and under emulation a lease would expire.
_NO_LEADER_ELECTION = {"extraArgs": {"leader-elect": "false"}}
_CLUSTER = {
    "kind": "ClusterConfiguration",
    "imageRepository": "localhost",
    "etcd": {"local": {"imageTag": _ETCD}},
    "dns": {"imageTag": "test"},
    "apiServer": {"timeoutForControlPlane": "20m"},
    "controllerManager": _NO_LEADER_ELECTION,
    "scheduler": _NO_LEADER_ELECTION,
}
_KUBELET = {"kind": "KubeletConfiguration", "cgroupDriver": "cgroupfs", "cgroupRoot": "/"}
_INIT = {"kind": "InitConfiguration", "patches": {"directory": "/kind/patches"}}
#: The additions to kind's config that this node image needs.
CONFIG = {"kubeadmConfigPatches": [yaml.safe_dump(patch) for patch in (_CLUSTER, _KUBELET, _INIT)]}
# The emulated control plane is slow enough to fail its probes and be restarted repeatedly.
_NO_PROBES = [
    {"op": "remove", "path": f"/spec/containers/0/{probe}Probe"}
    for probe in ("startup", "liveness")
]

_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipMasq": True,
            "ipam": {
                "type": "host-local",
                "subnet": "10.244.0.0/24",
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }
    ],
}
_CONTAINERD = f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{_PAUSE}"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
containerd.snapshotter = "overlayfs"
"""
# kubeadm starts this unit.
_KUBELET_UNIT = """\
[Unit]
Requires=containerd.service
After=containerd.service
[Service]
EnvironmentFile=/var/lib/kubelet/kubeadm-flags.env
TimeoutStartSec=infinity
ExecStartPre=ctr --namespace=k8s.io images import /kind/images.tar
ExecStart=/usr/local/bin/kubelet $KUBELET_KUBEADM_ARGS --config=/var/lib/kubelet/config.yaml \\
  --kubeconfig=/etc/kubernetes/kubelet.conf \\
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf
"""
# kubeadm's default Corefile is too new for conda-forge's CoreDNS.
_COREFILE = """\
.:53 {
    health
    ready
    kubernetes cluster.local
}
"""


def build_minimal_rootfs():
    return build_debian_rootfs(SUITE, "etcd-server", "iptables", "socat")


def write_node_image(path, *extra_images):
    """Write the node image to `path`, with `extra_images` preloaded for its pods."""
    directory = path.parent
    kubernetes = [f"kubernetes-{part}={_KUBERNETES}" for part in ("server", "client")]
    tools = conda_tools(*kubernetes, "coredns=1.8.4")
    version = f"v{_KUBERNETES}"

    programs = {f"usr/local/bin/{name}": tools / name for name in (*_PROGRAMS, "coredns")}
    layers = [
        build_minimal_rootfs(),
        write_tar(directory / "programs", programs | {"Corefile": _COREFILE}),
    ]
    names = [f"localhost/{name}:{version}" for name in _PROGRAMS]
    images = write_images(
        directory / "system",
        Image([*names, f"localhost/etcd:{_ETCD}"], layers, []),
        Image(["localhost/coredns:test"], layers, ["sh", "-c", "exec coredns -conf /Corefile"]),
        Image([_PAUSE], layers[:1], ["sh", "-c", "trap exit TERM; sleep infinity & wait"]),
        *extra_images,
    )
    files = {
        **{f"usr/local/bin/{name}": tools / name for name in ("kubeadm", "kubelet", "kubectl")},
        "etc/cni/net.d/pods.conflist": json.dumps(_NETWORK),
        "etc/containerd/config.toml": _CONTAINERD,
        "etc/systemd/system/kubelet.service": _KUBELET_UNIT,
        "kind/images.tar": images,
        "kind/version": version,
        **{
            f"kind/patches/{name}+json.json": json.dumps(_NO_PROBES)
            for name in (*_CONTROL_PLANE, "etcd")
        },
        # kind applies this file, and the plugin above needs no pod.
        "kind/manifests/default-cni.yaml": "apiVersion: v1\nkind: Namespace\nmetadata: {name: cni}",
    }
    packages = ("systemd", "containerd", "runc", "containernetworking-plugins", "iptables")
    layers = [build_debian_rootfs(SUITE, *packages), write_tar(directory / "node", files)]
    start = "mount --make-rshared / && exec /usr/lib/systemd/systemd"
    write_images(path, Image([IMAGE], layers, ["sh", "-c", start]))

"""Write image archives in the format of `docker save`, without running a container."""

import hashlib
import io
import json
import tarfile
from pathlib import Path
from typing import NamedTuple

_PATH = "PATH=/usr/local/bin:/usr/sbin:/usr/bin"


class Image(NamedTuple):
    names: list
    #: Tar files.
    layers: list
    entrypoint: list


def write_tar(path, files):
    """Write a tar file at `path`. `files` maps each name to its text or to a Path to copy."""
    with tarfile.open(path, "w", dereference=True) as tar:
        for name, content in files.items():
            if isinstance(content, Path):
                tar.add(content, name)
            else:
                entry = tarfile.TarInfo(name)
                entry.size = len(content.encode())
                tar.addfile(entry, io.BytesIO(content.encode()))
    return path


def write_images(path, *images):
    """Write `images` to one archive at `path`. A shared layer is stored once."""
    digests = {layer: _hash_file(layer) for image in images for layer in image.layers}
    files, manifest = {f"{digest}.tar": layer for layer, digest in digests.items()}, []
    for index, image in enumerate(images):
        layer_digests = [digests[layer] for layer in image.layers]
        files[f"{index}.json"] = json.dumps(
            {
                "os": "linux",
                "architecture": "amd64",
                "config": {"Entrypoint": image.entrypoint, "Env": [_PATH, "container=docker"]},
                "rootfs": {
                    "type": "layers",
                    "diff_ids": [f"sha256:{digest}" for digest in layer_digests],
                },
            }
        )
        layers = [f"{digest}.tar" for digest in layer_digests]
        manifest.append({"Config": f"{index}.json", "RepoTags": image.names, "Layers": layers})
    return write_tar(path, files | {"manifest.json": json.dumps(manifest)})


def _hash_file(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

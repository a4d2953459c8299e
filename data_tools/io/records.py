"""TFRecord shards with an index, so that any batch can be read without reading the rest."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import InputError, reading
from data_tools.io.files import read_versioned, write_json

# Version 2 adds an optional `outline` to ultrasound frames, so version 1 reads as it is.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
# A TFRecord is an 8-byte length, its 4-byte checksum, the data and a 4-byte checksum.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4


@dataclass(frozen=True)
class Shard:
    """One patient's `tf.train.Example`s. Each feature is an array's little-endian bytes."""

    file: str
    offsets: list[int]  # One more than there are records: the last is the size of the file.
    checksums: list[int]

    def __post_init__(self) -> None:
        if Path(self.file).name != self.file or len(self.offsets) != len(self.checksums) + 1:
            raise ValueError("the index of a shard is inconsistent")

    @classmethod
    def write(cls, path: Path, records: Iterable[Mapping[str, np.ndarray]]) -> "Shard":
        import tensorflow as tf

        offsets, checksums = [0], []
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in records:
                example = tf.train.Example()
                for name, array in record.items():
                    example.features.feature[name].bytes_list.value.append(array.tobytes())
                data = example.SerializeToString(deterministic=True)
                writer.write(data)
                offsets.append(offsets[-1] + _HEADER_BYTES + len(data) + _FOOTER_BYTES)
                checksums.append(zlib.crc32(data))
        return cls(path.name, offsets, checksums)

    def check(self, folder: Path) -> None:
        path = folder / self.file
        if not path.is_file() or path.stat().st_size != self.offsets[-1]:
            raise InputError(f"{path}: is missing or truncated. Copy or convert the data again.")

    def read(self, folder: Path, index: int, feature: str, dtype: str) -> np.ndarray:
        import tensorflow as tf

        start = self.offsets[index] + _HEADER_BYTES
        with (folder / self.file).open("rb") as file:
            file.seek(start)
            data = file.read(self.offsets[index + 1] - _FOOTER_BYTES - start)
        if zlib.crc32(data) != self.checksums[index]:
            raise InputError(
                f"{folder / self.file}: record {index} is damaged. Copy or convert the data again."
            )
        example = tf.train.Example.FromString(data)
        return np.frombuffer(example.features.feature[feature].bytes_list.value[0], dtype)


def write_manifest(folder: Path, kind: str, content: Mapping[str, Any]) -> None:
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "kind": kind, **content}, None)


class Records:
    """What the two kinds of record folder share."""

    kind: str

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        manifest = read_versioned(self.folder, MANIFEST, "a folder of records", FORMAT_VERSION)
        if manifest.get("kind") != self.kind:
            raise InputError(f"{folder}: holds {manifest.get('kind')} records, not {self.kind}.")
        self.fingerprint = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
        with reading(self.folder / MANIFEST, "a manifest"):
            self.synthetic = bool(manifest["synthetic"])
            self.shards = {one["name"]: Shard(**one["shard"]) for one in manifest["patients"]}
            self._load(manifest)
        for shard in self.shards.values():
            shard.check(self.folder)

    @property
    def patients(self) -> list[str]:
        return list(self.shards)

    def _load(self, manifest: dict[str, Any]) -> None:
        raise NotImplementedError

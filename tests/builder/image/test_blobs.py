import gzip
import random

import pytest
import zstandard

from torchkiln.clients.store import Store
from torchkiln.files import sha256_bytes, sha256_file
from torchkiln.image import oci
from torchkiln.image.oci import BlobCache, Compression


def add(folder, data, compression):
    folder.mkdir(exist_ok=True)
    (folder / "layer").write_bytes(data)
    return BlobCache(Store(folder), compression).add("test", folder / "layer", f"sha256:{sha256_bytes(data)}")


def words(seed, size):
    generator = random.Random(seed)
    vocabulary = [generator.randbytes(generator.randint(1, 40)) for _ in range(3000)]
    return b"".join(generator.choices(vocabulary, k=size // 15))[:size]


@pytest.mark.parametrize(("compression", "opener"), [(Compression.GZIP, gzip.open), (Compression.ZSTD, zstandard.open)])
@pytest.mark.parametrize("seed", range(6))
def test_any_number_of_cores_gives_one_blob_that_unpacks_to_the_layer(tmp_path, monkeypatch, compression, opener, seed):
    monkeypatch.setattr(oci, "_CHUNK_BYTES", 4096)
    data = words(seed, 4096 * (seed + 1) + seed % 3 - 1)
    found = set()
    for cores in (1, 2, 7):
        monkeypatch.setattr(oci, "_CORES", cores)
        blob = add(tmp_path / str(cores), data, compression)
        assert blob.digest == f"sha256:{sha256_file(blob.path)}"
        with opener(blob.path) as file:
            assert b"".join(iter(lambda: file.read(1000), b"")) == data
        found.add(blob.digest)
    assert len(found) == 1


@pytest.mark.parametrize(
    ("compression", "digest"), [(Compression.GZIP, "6a085cb84ea2e908"), (Compression.ZSTD, "8428ac7da631d620")]
)
def test_the_compressors_give_the_bytes_that_every_recorded_digest_depends_on(tmp_path, compression, digest):
    assert add(tmp_path, words(0, 9_000_000), compression).digest[7:23] == digest

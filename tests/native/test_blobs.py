import gc
import hashlib
import os

import numpy as np
import pytest

from dataflow import blobs, cache

WEIGHTS = np.arange(100_000, dtype=np.float32).reshape(250, 400)
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    return tmp_path / "compiled"


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of the large arrays and files that have been hashed."""
    sizes, of_bytes, of_file = [], hashlib.sha256, hashlib.file_digest

    def sha256(data=b""):
        sizes.extend([len(data)] * (len(data) >= blobs.LARGE_BYTES))
        return of_bytes(data)

    def file_digest(file, name):
        sizes.append(os.fstat(file.fileno()).st_size)
        return of_file(file, name)

    monkeypatch.setattr(hashlib, "sha256", sha256)
    monkeypatch.setattr(hashlib, "file_digest", file_digest)
    return sizes


@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("array", [WEIGHTS, WEIGHTS.T, WEIGHTS[:0], np.array(True)])
def test_a_stored_array_is_equal_aligned_and_read_only(monkeypatch, is_on, array):
    if not is_on:
        monkeypatch.setenv(cache.VARIABLE, "")
    stored = cache.store(array)
    np.testing.assert_array_equal(stored, array, strict=True)
    assert stored.ctypes.data % 64 == 0 or not array.size
    assert cache.store(array.copy()).ctypes.data == stored.ctypes.data or not array.size
    with pytest.raises(ValueError, match="WRITEABLE"):
        stored.setflags(write=True)
    blobs.page_out(stored)
    np.testing.assert_array_equal(stored, array)


def test_weights_are_built_and_hashed_once(hashed):
    first = cache.mapped("key", WEIGHTS.copy)
    second = cache.mapped("key", pytest.fail)
    assert blobs.digest_of(first) == blobs.digest_of(second.reshape(-1)) == DIGEST
    assert hashed == [WEIGHTS.nbytes]


def test_part_of_a_blob_or_another_order_has_its_own_digest():
    stored = cache.store(WEIGHTS)
    for view in stored.T, stored[1:], stored[::-1]:
        assert blobs.digest_of(view) == hashlib.sha256(view.tobytes()).hexdigest()


def test_only_a_read_only_arrays_digest_is_remembered(hashed):
    array = WEIGHTS.copy()
    assert blobs.digest_of(array) == DIGEST
    array[0] = 7
    array.setflags(write=False)
    assert blobs.digest_of(array) == blobs.digest_of(array) != DIGEST
    assert len(hashed) == 2


@pytest.mark.parametrize("damage", [lambda file: file.write(b"?!"), lambda file: file.truncate(64)])
def test_a_blob_that_was_written_to_is_built_again(folder, damage):
    cache.mapped("key", WEIGHTS.copy)
    with (folder / f"{DIGEST}.blob").open("r+b") as file:
        damage(file)
    assert cache.fetch(DIGEST) is None
    np.testing.assert_array_equal(cache.mapped("key", WEIGHTS.copy), WEIGHTS)
    assert cache.fetch(DIGEST) is not None


def test_a_blob_that_lost_its_times_is_checked_once(folder, hashed):
    cache.store(WEIGHTS)
    (folder / f"{DIGEST}.blob").touch()
    for _ in range(2):
        assert cache.fetch(DIGEST).tobytes() == WEIGHTS.tobytes()
    assert len(hashed) == 2


def test_a_blob_under_another_name_or_open_to_others_is_not_used(folder):
    cache.store(WEIGHTS)
    os.link(folder / f"{DIGEST}.blob", folder / f"{'0' * 64}.blob")
    assert cache.fetch("0" * 64) is None
    (folder / f"{DIGEST}.blob").chmod(0o666)
    assert cache.fetch(DIGEST) is None


def test_the_blob_used_longest_ago_is_evicted_and_stays_valid_where_it_is_mapped(
    folder, monkeypatch
):
    held = [cache.store(WEIGHTS + n) for n in range(2)]
    for age, array in enumerate(held):
        path = folder / f"{blobs.digest_of(array)}.blob"
        os.utime(path, (1000 + age, path.stat().st_mtime))
    cache.fetch(DIGEST)
    monkeypatch.setattr(cache, "_MOST_BYTES", int(2.5 * WEIGHTS.nbytes))
    monkeypatch.setattr(cache, "_allowances", {})
    cache.store(WEIGHTS + 2)
    assert [cache.fetch(blobs.digest_of(each)) is None for each in held] == [False, True]
    np.testing.assert_array_equal(held[1], WEIGHTS + 1)


def test_a_mapping_holds_no_descriptor_and_ends_with_its_last_array(folder):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(folder) in maps.read()

    if not os.path.exists("/proc/self/maps"):
        pytest.skip("needs Linux")
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    row = cache.store(WEIGHTS)[3]
    assert is_mapped()
    assert len(os.listdir("/proc/self/fd")) <= before
    del row
    assert not is_mapped()

import bz2
import gzip
import io
import lzma
import os
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.archives import hard_link, member, symlink, tar, tree
from triton_shard.compression import zstd
from triton_shard.errors import WeightsError
from triton_shard.weights import extract as extraction

FILES = {"a/b.txt": b"text" * 200, "empty": b"", "é" * 100: b"\0" * 1024}
SMALL_TAR = tar(*FILES.items())
COMPRESSORS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "xz": lzma.compress,
    "bzip2": bz2.compress,
}


def in_pieces(data, size):
    """Through one buffer, as a download delivers them."""
    buffer = memoryview(bytearray(size))
    for start in range(0, len(data), size):
        piece = data[start : start + size]
        buffer[: len(piece)] = piece
        yield buffer[: len(piece)]


def extract(data, folder=None, piece_size=4096):
    with tempfile.TemporaryDirectory() as scratch:
        extraction.extract(in_pieces(data, piece_size), folder or Path(scratch), "the archive")
        return tree(folder or Path(scratch))


@settings(max_examples=60)
@given(
    st.dictionaries(st.text("aé .-", min_size=1, max_size=110).map("d/x{}".format), st.binary(max_size=1500)),
    st.sampled_from(list(COMPRESSORS.values())),
    st.integers(1, 3000),
    st.integers(1, 9000),
)
def test_any_files_come_out_whole_however_they_are_cut_and_compressed(files, compress, piece_size, split):
    data = tar(*files.items())
    assert extract(compress(data[:split]) + compress(data[split:]), piece_size=piece_size) == files


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_an_archive_cut_anywhere_fails(compression):
    # Up to the end mark: whole blocks of padding after it carry nothing.
    end = -(-len(SMALL_TAR.rstrip(b"\0")) // 512) * 512 + 1024 + 1024
    data = COMPRESSORS[compression](SMALL_TAR[:end])
    assert extract(data) == FILES
    for length in range(0, len(data), 64 if compression == "plain" else 1):
        with pytest.raises(WeightsError, match="the archive was not unpacked"):
            extract(data[:length])


@pytest.mark.parametrize("compression", ["gzip", "zstd", "xz", "bzip2"])
def test_a_flipped_bit_fails_or_changes_nothing(compression):
    data, failures = COMPRESSORS[compression](SMALL_TAR), 0
    for position in range(len(data)):
        try:
            assert extract(data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]) == FILES
        except WeightsError:
            failures += 1
    assert failures > len(data) * 0.8


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SMALL_TAR[:1536] + b"X" + SMALL_TAR[1537:], "header at byte 1,536"),
        (SMALL_TAR[:1536] + bytes(512) + SMALL_TAR[2048:], "data follows its end mark"),
        (SMALL_TAR + SMALL_TAR, "several archives"),
        (b"<!DOCTYPE html>" + b" " * 600, "not a tar archive.*DOCTYPE"),
        (gzip.compress(b"no tar"), "not a tar archive"),
        (b"", "is empty"),
        (member("x", tarfile.XHDTYPE, size=2**30).tobuf(tarfile.USTAR_FORMAT), "header is longer"),
        (member("x", size=10**13).tobuf(), "unpacks to more than 8.0 TB"),
        (tar(member("null", tarfile.CHRTYPE)), "special file"),
        (tar(("a", b""), ("a/b", b"")), "a file and a folder"),
        (tar(("a/" * 200 + "b", b"")), "folders deep"),
        (tar(symlink("a", "b"), symlink("b", "a")), "circle"),
        (tar(hard_link("a", "b")), "which it lacks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_with_its_cause(data, cause):
    with pytest.raises(WeightsError, match=cause):
        extract(data)


def test_a_member_that_cannot_fit_is_refused_before_it_is_written():
    with pytest.raises(OSError, match=r"'x' needs 7\.0 TB, with .* free"):
        extract(member("x", size=7 * 10**12).tobuf())


def test_a_zip_is_named_as_one():
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("config.json", "{}")
    with pytest.raises(WeightsError, match=r"not a tar archive.*PK"):
        extract(output.getvalue())


def test_the_member_limit_counts_implied_folders(monkeypatch):
    monkeypatch.setattr(extraction, "MAX_MEMBERS", 3)
    assert len(extract(tar(*[(name, b"") for name in "abc"]))) == 3
    for data in (tar(*[(name, b"") for name in "abcd"]), tar(("a/b/c/d/e/f", b""))):
        with pytest.raises(WeightsError, match="more than 3 members"):
            extract(data)


def test_links_read_as_their_targets():
    links = symlink("model.bin", "weights.bin"), hard_link("copy.bin", "weights.bin"), symlink("a/b", "../model.bin")
    files = extract(tar(links[0], ("weights.bin", b"W"), *links[1:], hard_link("again", "model.bin")))
    assert files == dict.fromkeys(["weights.bin", "model.bin", "copy.bin", "a/b", "again"], b"W")


@pytest.mark.parametrize(
    "members",
    [
        [("../victim", b"new")],
        [("a/../../victim", b"new")],
        [symlink("a", "../victim")],
        [symlink("a", "{victim}")],
        [symlink("a", ".."), ("a/victim", b"new")],
        [symlink("a", ".."), symlink("a/other", "x")],
        [symlink("a", "."), symlink("b", "a/../victim")],
        [symlink("a", "../out/b"), ("b", b"")],
        [hard_link("a", "../victim"), ("a", b"new")],
        [hard_link("a", "{victim}"), ("a", b"new")],
        [symlink("d/a", "../victim"), hard_link("b", "d/a")],
    ],
)
def test_nothing_lands_or_points_outside(members, tmp_path):
    victim = tmp_path / "victim"
    victim.write_bytes(b"old")
    for each in members:
        if isinstance(each, tarfile.TarInfo):
            each.linkname = each.linkname.format(victim=victim)
    (tmp_path / "out").mkdir()
    with pytest.raises(WeightsError):
        extract(tar(*members), tmp_path / "out")
    assert (victim.read_bytes(), victim.stat().st_nlink, sorted(os.listdir(tmp_path))) == (b"old", 1, ["out", "victim"])  # noqa: PTH208


def test_absolute_names_land_inside_and_a_later_member_wins():
    data = tar(("/a", b"1"), hard_link("b", "a"), ("./a", b"2"), symlink("c", "/etc"), ("c", b"3"), hard_link("c", "c"))
    assert extract(data) == {"a": b"2", "b": b"1", "c": b"3"}


@pytest.mark.parametrize("layout", ["gnu", "posix"])
def test_what_gnu_tar_packs_comes_out_readable(layout, tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    for folder in (source, output):
        folder.mkdir()
    with (source / ("sparse" * 30)).open("wb") as file:
        file.seek(3 * 2**20)
        file.write(b"end")
    for name, mode in {"private": 0o400, "program": 0o4755}.items():
        (source / name).write_text(name)
        (source / name).chmod(mode)
    data = subprocess.check_output(["tar", "c", "--sparse", f"--format={layout}", "-C", source, "."])
    assert extract(data, output) == tree(source)
    (tmp_path / "usual").touch()
    assert (output / "private").stat().st_mode == (tmp_path / "usual").stat().st_mode
    assert (output / "program").stat().st_mode & 0o4100 == 0o100

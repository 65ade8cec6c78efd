import pytest

from algoray.datasets.unpacking import unpack
from algoray.runner.errors import UsageError
from tests.datasets.imagenet_files import tar

FILES = {"a/b/one.txt": b"1" * 512, "../../two.txt": b"2" * 512, "a/three.bin": b"3"}


def unpacked(tmp_path, content):
    (archive := tmp_path / "archive.tar").write_bytes(content)
    folder = unpack(archive, tmp_path, lambda name: name.endswith(".txt"), levels=1)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.txt")}


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_wanted_files_land_inside_the_folder(tmp_path, mode):
    assert unpacked(tmp_path, tar(FILES, mode)) == {"b/one.txt": b"1" * 512, "two.txt": b"2" * 512}


@pytest.mark.parametrize(
    "content",
    [
        tar(FILES)[:1024],
        tar(FILES)[:700],
        tar(FILES)[:1024] + b"?" + tar(FILES)[1025:],
        tar(FILES, "w:gz")[:-6],
        tar(FILES, "w:gz")[:-8] + bytes(8),
        b"<html>",
    ],
    ids=["between members", "within a member", "header", "stream", "checksum", "no archive"],
)
def test_a_damaged_archive_is_refused(tmp_path, content):
    with pytest.raises(UsageError, match=r"archive\.tar is cut off or damaged"):
        unpacked(tmp_path, content)

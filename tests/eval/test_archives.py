"""A set's tar file is unpacked into its own folder and nowhere else, on a Python with no extraction filters too."""

import io
import tarfile

import pytest

from parallelvlm import ParallelVLMError
from parallelvlm.eval.sets.folder import SetFolder

FILE, SYMLINK, HARD_LINK = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.fixture
def packed(tmp_path, monkeypatch):
    """A set whose archive has these members: a name, a type, and a file's text or a link's target."""
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path / "cache/unpacked")
    extractall = tarfile.TarFile.extractall
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path: extractall(self, path))  # as in 3.11.2
    monkeypatch.delattr(tarfile, "data_filter", raising=False)

    def pack(*members):
        (tmp_path / "set").mkdir()
        with tarfile.open(tmp_path / "set/videos.tar", "w") as archive:
            for name, kind, text in members:
                member = tarfile.TarInfo(name)
                member.type, member.mode = kind, 0o4777
                member.size, member.linkname = (len(text), "") if kind == FILE else (0, text)
                archive.addfile(member, io.BytesIO(text.encode()))
        return SetFolder(tmp_path / "set", print)

    return pack


def test_files_and_the_links_among_them_are_unpacked_and_again_after_a_kill(packed, tmp_path):
    folder = packed(
        ("./", tarfile.DIRTYPE, ""),
        ("more/soft.mp4", SYMLINK, "../videos/a.mp4"),
        ("./videos/a.mp4", FILE, "one"),
        ("videos/a.mp4", HARD_LINK, "./videos/a.mp4"),  # what tar makes of a file that is named twice
        ("more/hard.mp4", HARD_LINK, "videos/a.mp4"),
        ("data", SYMLINK, "videos"),
        ("/rooted.mp4", FILE, "two"),
    )
    names = ("videos/a.mp4", "more/soft.mp4", "more/hard.mp4", "data/a.mp4", "rooted.mp4")
    for _ in range(2):
        assert [folder.video(name)[1].read_text() for name in names] == ["one"] * 4 + ["two"]
        assert folder.video(names[0])[1].stat().st_mode & 0o7111 == 0
        (tmp_path / "cache/unpacked/.unpacked").unlink()
        folder = SetFolder(folder.root, print)


def test_a_link_cannot_climb_out_through_another(packed, tmp_path):
    folder = packed(("here", SYMLINK, "."), ("here/a.mp4", SYMLINK, "../mine"), ("mine", FILE, "theirs"))
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/mine").write_text("mine")
    assert folder.video("a.mp4")[1].read_text() == "theirs"


@pytest.mark.parametrize(
    "members",
    [
        [("../mine", FILE, "theirs")],
        [("videos/../../mine", FILE, "theirs")],
        [("up", SYMLINK, ".."), ("up/mine", FILE, "theirs")],
        [("a.mp4", SYMLINK, "{cache}/mine")],
        [("a.mp4", HARD_LINK, "../mine"), ("a.mp4", FILE, "theirs")],
        [("a.mp4", tarfile.FIFOTYPE, "")],
    ],
)
def test_a_member_that_leaves_the_folder_or_is_no_file_is_refused(packed, tmp_path, members):
    (cache := tmp_path / "cache").mkdir()
    (cache / "mine").write_text("mine")
    folder = packed(*((name, kind, text.format(cache=cache)) for name, kind, text in members))
    with pytest.raises(ParallelVLMError, match=r"cannot unpack .*videos\.tar: its member"):
        folder.video("a.mp4")
    assert (cache / "mine").read_text() == "mine"
    assert [
        path for path in cache.glob("unpacked/**/*") if cache / "unpacked" not in (path / "x").resolve().parents
    ] == []

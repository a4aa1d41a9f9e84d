"""Which files of a folder are taken for videos."""

from parallelvlm.system.folders import list_videos

BINARY, TEXT = b"\0\0\0\x18\xff\xd8" * 9, "title = 'café'\r\n\tok\n".encode()
SIDECARS = {
    **dict.fromkeys(["C0001M01.XML", "IMG_1.AAE", "a.mp4.xmp", "a.toml", "DJI_1.SRT", "a.fcpxml", "README"], TEXT),
    **dict.fromkeys(["GOPR1.THM", "GOPR1.WAV", "C0001R01.BIM", "Thumbs.db", "a.prproj", "a.mp4.pek"], BINARY),
    **dict.fromkeys(["BDMV/CLIPINF/0.CPI", "BDMV/PLAYLIST/0.MPL", "BDMV/INDEX.BDM", "VIDEO_TS/VTS_01_0.IFO"], BINARY),
    **dict.fromkeys(["M4ROOT/STATUS.BIN", "M4ROOT/THMBNL/C0001T01.JPG", "AVF_INFO/PRV00001.BIN"], BINARY),
    "long.unheard-of": "é".encode() * 5000,
    "odd.unheard-of": b"x" + "é".encode() * 5000,
    "wide.unheard-of": "notes".encode("utf-16"),
}
VIDEOS = {
    **dict.fromkeys(["C0001.MP4", "GL01.LRV", "DJI_1.LRF", "BDMV/STREAM/0.MTS", "photo.jpg", "frames.npy"], BINARY),
    **dict.fromkeys(["no extension", "AVSEQ01.DAT", "dump.bin", "a.unheard-of", "xml/a.xml.mp4"], BINARY),
    **dict.fromkeys(["failed download.mp4", "pointer.MOV", "a.ts", "a.y4m"], TEXT),
    **dict.fromkeys(["empty.mp4", "empty"], b""),
}


def test_sidecars_are_left_out_and_whatever_may_be_a_video_is_kept_even_if_broken(tmp_path):
    for name, data in (SIDECARS | VIDEOS).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert list_videos(tmp_path) == sorted(VIDEOS)

"""E2B's `Volume`, and `volume_mounts`."""

import io
import os

import pytest
from e2b import NotFoundException, SandboxException, Volume, VolumeException


@pytest.fixture
def volume(unique):
    volume = Volume.create(unique)
    yield volume
    Volume.destroy(volume.volume_id)


def test_a_volume_is_listed_found_and_destroyed(volume):
    assert (volume.volume_id, volume.name) in [(info.volume_id, info.name) for info in Volume.list()]
    assert Volume.connect(volume.volume_id).token == volume.token
    with pytest.raises(VolumeException, match=r"409: .*exists"):
        Volume.create(volume.name)
    assert [Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)] == [True, False]
    with pytest.raises(NotFoundException):
        Volume.get_info(volume.volume_id)


def test_files_are_written_described_changed_and_removed(volume):
    data = os.urandom(3 << 20)
    written = volume.write_file("/a b/ü/data", io.BytesIO(data), force=True, uid=7, mode=0o400)
    assert (written.name, written.path, written.size, written.uid) == ("data", "/a b/ü/data", len(data), 7)
    assert b"".join(volume.read_file("a b/ü/data", format="stream")) == data
    changed = volume.update_metadata("/a b/ü/data", gid=8, mode=0o4640)
    assert (changed.uid, changed.gid, changed.mode) == (7, 8, 0o640)
    assert volume.write_file("/a b/ü/data", "").mode == 0o640
    assert volume.make_dir("/other", mode=0o777).mode == 0o777
    assert [entry.path for entry in volume.list("/", depth=2)] == ["/a b", "/a b/ü", "/other"]
    with pytest.raises(VolumeException, match="409"):
        volume.make_dir("/other")
    with pytest.raises(NotFoundException):
        volume.write_file("/absent/note", "text")
    volume.remove("/a b")
    assert not volume.exists("/a b/ü")
    assert [entry.name for entry in volume.list("/")] == ["other"]


def test_sandboxes_share_a_volume_whose_symlinks_the_daemon_never_follows(server, volume, create):
    volume.write_file("/note", "from outside")
    first, second = (create(volume_mounts={"/data": volume}) for _ in range(2))
    assert first.get_info().volume_mounts == [{"name": volume.name, "path": "/data"}]
    first.commands.run("echo -n ', first' >>/data/note; ln -s / /data/root; ln -s ../volume.json /data/up")
    second.files.write("/data/uploaded", second.files.read("/data/note"))
    assert volume.read_file("/uploaded") == "from outside, first"
    assert volume.get_info("/root").target == "/"
    for path in ["/root/etc/passwd", "/up", "/../volume.json"]:
        with pytest.raises(VolumeException, match="400"):
            volume.read_file(path)
    stolen = {"Authorization": f"Bearer {volume.token[:-1]}"}
    assert server.request("GET", f"/volumecontent/{volume.volume_id}/file?path=note", headers=stolen).status_code == 401
    with pytest.raises(SandboxException, match=r"volume .*absent"):
        create(volume_mounts={"/data": "absent"})
    first.kill()
    second.kill()

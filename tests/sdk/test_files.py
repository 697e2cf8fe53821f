"""Reading, writing and arranging a guest's files."""

import hashlib
import io
import random
from datetime import UTC, datetime, timedelta

import pytest
from e2b import AuthenticationException, FileNotFoundException, FileType, InvalidArgumentException

from harness.guest import output

DATA = random.Random(0).randbytes(300_000)


@pytest.fixture
def files(sandbox):
    return sandbox.files


@pytest.fixture
def path(folder):
    return f"{folder}/note"


def test_text_comes_back_as_written(files, path):
    written = files.write(path, "héllo\r\n")
    assert (written.name, written.path, written.type) == ("note", path, FileType.FILE)
    assert files.read(path) == "héllo\r\n"


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        pytest.param(bytes, {}, id="bytes in a form"),
        pytest.param(bytes, {"use_octet_stream": True}, id="raw bytes"),
        pytest.param(bytes, {"gzip": True}, id="gzipped bytes"),
        pytest.param(io.BytesIO, {}, id="a raw file"),
        pytest.param(io.BytesIO, {"use_octet_stream": False}, id="a file in a form"),
        pytest.param(io.BytesIO, {"gzip": True}, id="a gzipped file"),
        pytest.param(lambda data: iter([data[:7], data[7:]]), {}, id="chunks"),
    ],
)
def test_every_kind_of_upload_arrives_whole(files, path, wrap, options):
    files.write(path, wrap(DATA), **options)
    assert files.read(path, format="bytes") == DATA


@pytest.mark.parametrize("gzip", [False, True], ids=["plain", "gzip"])
def test_a_file_is_read_as_bytes_and_as_a_stream(files, path, gzip):
    files.write(path, DATA)
    assert files.read(path, format="bytes", gzip=gzip) == DATA
    assert b"".join(files.read(path, format="stream", gzip=gzip)) == DATA


def test_commands_see_the_same_bytes(sandbox, files, path):
    data = DATA * 10
    files.write(path, data)
    assert output(sandbox, f"md5sum {path}").split()[0] == hashlib.md5(data).hexdigest()


@pytest.mark.parametrize("raw", [False, True], ids=["form", "raw"])
def test_a_write_truncates_even_to_nothing(files, path, raw):
    files.write(path, "longer")
    files.write(path, "", use_octet_stream=raw)
    assert files.read(path) == ""


def test_a_file_of_unknown_size_is_read_whole(files):
    assert "MemTotal:" in files.read("/proc/meminfo")


def test_many_files_are_written_at_once(files, folder):
    contents = {f"{folder}/{name}": name for name in ("a", "deep/er/b", 'a "quoted" é; name')}
    written = files.write_files([{"path": path, "data": data} for path, data in contents.items()])
    assert [entry.path for entry in written] == list(contents)
    assert {path: files.read(path) for path in contents} == contents


def test_a_name_may_hold_what_urls_reserve(files, folder):
    name = "a b+c&d=%41?#é"
    files.write(f"{folder}/{name}", "hello")
    assert [entry.name for entry in files.list(folder)] == [name]
    assert files.read(f"{folder}/{name}") == "hello"


@pytest.mark.parametrize(("prefix", "user", "home"), [("", None, "/home/user"), ("~/", "root", "/root")])
def test_a_relative_path_starts_at_home(files, unique, prefix, user, home):
    assert files.write(prefix + unique, "hello", user=user).path == f"{home}/{unique}"
    assert files.get_info(prefix + unique, user=user).path == f"{home}/{unique}"
    assert files.read(prefix + unique, user=user) == "hello"


@pytest.mark.parametrize(("user", "owner"), [(None, "user"), ("root", "root")])
def test_what_is_made_belongs_to_the_user(files, folder, user, owner):
    files.write(f"{folder}/parent/note", "", user=user)
    files.make_dir(f"{folder}/made", user=user)
    assert [(entry.owner, entry.group) for entry in files.list(folder, depth=2)] == [(owner, owner)] * 3


def test_an_upload_may_go_where_its_user_could_not_write(files, unique):
    files.write(f"/etc/{unique}", "")
    assert files.get_info(f"/etc/{unique}").owner == "user"


@pytest.mark.parametrize("raw", [False, True], ids=["form", "raw"])
def test_metadata_is_kept_under_lower_case_keys(files, folder, path, raw):
    written = files.write(path, "hello", metadata={"Origin": "a test"}, use_octet_stream=raw)
    assert written.metadata == {"origin": "a test"}
    assert files.get_info(path).metadata == {"origin": "a test"}
    assert files.list(folder)[0].metadata == {"origin": "a test"}


def test_info_describes_a_file(sandbox, files, path):
    sandbox.commands.run(f"printf hello >{path}; chmod 640 {path}")
    info = files.get_info(path)
    assert (info.name, info.path, info.type, info.size, info.mode) == ("note", path, FileType.FILE, 5, 0o640)
    assert info.permissions.endswith("rw-r-----")
    assert info.symlink_target is None
    assert abs(info.modified_time - datetime.now(UTC)) < timedelta(minutes=5)


def test_info_describes_a_link(sandbox, files, path):
    sandbox.commands.run(f"ln -s /etc {path}")
    info = files.get_info(path)
    assert (info.type, info.symlink_target, info.symlink_target_type) == (FileType.SYMLINK, "/etc", FileType.DIR)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_listing_goes_as_deep_as_asked(files, folder, depth):
    files.write(f"{folder}/a/b/c", "")
    levels = [(f"{folder}/a", FileType.DIR), (f"{folder}/a/b", FileType.DIR), (f"{folder}/a/b/c", FileType.FILE)]
    assert {(entry.path, entry.type) for entry in files.list(folder, depth=depth)} == set(levels[:depth])


def test_an_empty_folder_lists_nothing(files, folder):
    assert files.list(folder) == []


def test_exists_tells_what_is_there(files, folder, path):
    assert files.exists(folder)
    assert not files.exists(path)


def test_make_dir_makes_parents_and_tells_if_the_folder_is_new(files, folder):
    assert files.make_dir(f"{folder}/a/b")
    assert not files.make_dir(f"{folder}/a/b")
    assert files.get_info(f"{folder}/a/b").type == FileType.DIR


def test_rename_moves_a_file_and_makes_parents(files, folder, path):
    files.write(path, "hello")
    moved = files.rename(path, f"{folder}/new/name")
    assert (moved.name, moved.path) == ("name", f"{folder}/new/name")
    assert files.read(moved.path) == "hello"
    assert not files.exists(path)


def test_remove_takes_a_whole_tree_and_may_be_repeated(files, folder):
    files.write(f"{folder}/a/b", "")
    files.remove(folder)
    files.remove(folder)
    assert not files.exists(folder)


def test_removing_a_link_spares_its_target(sandbox, files, folder):
    sandbox.commands.run("mkdir target; touch target/note; ln -s target link", cwd=folder)
    files.remove(f"{folder}/link")
    assert {entry.name for entry in files.list(folder, depth=2)} == {"target", "note"}


@pytest.mark.parametrize("call", ["read", "get_info", "list", "watch_dir"])
def test_a_missing_path_is_not_found(files, path, call):
    with pytest.raises(FileNotFoundException):
        getattr(files, call)(path)


def test_a_missing_file_cannot_be_renamed(files, path):
    with pytest.raises(FileNotFoundException):
        files.rename(path, f"{path}.new")


def test_a_folder_cannot_be_read(files, folder):
    with pytest.raises(InvalidArgumentException):
        files.read(folder)


def test_a_folder_cannot_be_written(files, folder):
    with pytest.raises(InvalidArgumentException):
        files.write(folder, "hello")


@pytest.mark.parametrize("call", ["read", "get_info"])
def test_an_unknown_user_is_refused(files, call):
    with pytest.raises(AuthenticationException):
        getattr(files, call)("/etc/passwd", user="stranger")

import os

import pytest

from safefetch.sandbox import SandboxError
from safefetch.sandbox.files import MAX_DEPTH, MAX_ENTRIES
from tests.sandbox.support import output


def test_files_go_in_and_come_out(box):
    box.write_file("in/données.csv", "a,b\n1,2\n")
    box.write_file("helper.py", b"PNG = bytes(range(256))")
    code = """
        import helper, os
        with open('in/données.csv', 'a') as file: file.write('3,4\\n')
        os.rename('in/données.csv', 'in/data.csv')
        with open('plot.png', 'wb') as file: file.write(helper.PNG)
        print(os.path.abspath('plot.png'))
    """
    assert box.read_file(output(box, code)) == bytes(range(256))
    assert box.read_file("./in/data.csv") == b"a,b\n1,2\n3,4\n"
    assert box.list_files() == ["helper.py", "in/data.csv", "plot.png"]


def test_a_module_that_has_just_come_in_can_be_imported(box):
    box.write_file("first.py", "")
    output(box, "import os\nos.utime('.', (0, 0))\nimport first")
    box.write_file("second.py", "")
    assert box.run("os.utime('.', (0, 0))\nimport second").ok


@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
@pytest.mark.parametrize("tidy", ["rm -r $PWD", "rm -r $PWD; mkdir $PWD", "rm -r /tmp/sandbox.*"])
def test_a_cell_can_remove_the_folders_that_it_was_given(box, tidy, ending):
    output(box, f"import os\nassert not os.system({tidy!r})\n{ending}")
    box.write_file("in", "x")
    output(box, "import os\nassert not os.system('cp in ~ && cp in /dev/shm && mv in out')")
    assert box.list_files() == ["out"]


def test_a_link_in_place_of_the_working_directory_is_not_followed(box, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    output(box, f"import os\nos.rename(d := os.getcwd(), '/tmp/old'); os.symlink('{tmp_path}', d)")
    for use in (box.list_files, lambda: box.read_file("secret"), lambda: box.write_file("a", "")):
        with pytest.raises(OSError):
            use()
    assert os.listdir(tmp_path) == ["secret"]


def test_files_outlive_a_cell_that_was_killed(start):
    box = start()
    assert box.run("with open('f', 'w') as f: f.write('saved')\nimport os; os.abort()").state_lost
    assert box.read_file("f") == b"saved"


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "a/../../x", "/tmp/x", "a/" * 40, "a\0"])
def test_names_stay_in_the_working_directory(box, name):
    with pytest.raises(ValueError):
        box.write_file(name, b"")
    with pytest.raises(ValueError):
        box.read_file(name)
    assert box.list_files() == []


def test_no_link_is_followed(box, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    output(
        box, f"import os\nos.symlink('{tmp_path}/secret', 'file'); os.symlink('{tmp_path}', 'dir')"
    )
    assert box.list_files() == []
    for name in ("file", "dir/secret"):
        with pytest.raises(SandboxError, match="link"):
            box.read_file(name)
    with pytest.raises(SandboxError, match="link"):
        box.write_file("dir/new", b"x")
    box.write_file("file", b"replaced")
    assert box.read_file("file") == b"replaced"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the host's"]


def test_only_regular_files_are_read(box):
    code = """
        import os, socket
        os.mkfifo('fifo'); os.mkdir('folder'); socket.socket(socket.AF_UNIX).bind('socket')
    """
    output(box, code)
    open_before = len(os.listdir("/proc/self/fd"))
    assert box.list_files() == []
    for name in ("fifo", "folder", "socket", "fifo/x"):
        with pytest.raises(SandboxError, match="not a regular file"):
            box.read_file(name)
    with pytest.raises(IsADirectoryError):
        box.write_file("folder", b"")
    with pytest.raises(FileNotFoundError, match="folder/absent"):
        box.read_file("folder/absent")
    assert len(os.listdir("/proc/self/fd")) <= open_before


def test_reading_is_bounded(box):
    output(box, "open('sparse', 'wb').truncate(1 << 30)")
    with pytest.raises(SandboxError, match="over the limit"):
        box.read_file("sparse")
    box.write_file("ten", bytes(10))
    assert box.read_file("ten", max_bytes=10) == bytes(10)
    with pytest.raises(SandboxError, match="limit of 9 bytes"):
        box.read_file("ten", max_bytes=9)


def test_a_write_that_does_not_fit_changes_nothing(start):
    box = start(disk_bytes=1 << 20)
    box.write_file("data", b"old")
    with pytest.raises(SandboxError, match="disk_bytes"):
        box.write_file("data", bytes(2 << 20))
    assert (box.list_files(), box.read_file("data")) == (["data"], b"old")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (f"for n in range({MAX_ENTRIES + 1}): os.symlink('x', str(n))", "entries"),
        (f"os.makedirs('a/' * {MAX_DEPTH + 1})", "deep"),
        (
            "os.makedirs(d := ('a' * 250 + '/') * 10)\nfor n in range(900): open(f'{d}{n}', 'w')",
            "characters",
        ),
    ],
)
def test_listing_is_bounded(box, code, message):
    output(box, f"import os\n{code}")
    with pytest.raises(SandboxError, match=message):
        box.list_files()

"""A crowd of users sees nothing of each other, and leaves nothing behind."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.sandbox.support import eventually, is_running
from tests.server.support import (
    cgroups_of,
)


def test_a_hundred_users_come_and_go_thirty_at_once(serve):
    service = serve("--max-sandboxes=30", "--warm=2", "--allow-host=example.com")
    with service.sandbox() as box:  # so that what is opened once for the process is open
        box.run("1")
    service.wait_for("sandboxes_warm", 2)
    descriptors, process_count = service.descriptors(), len(service.descendants())
    processes, cgroups, ids = set(), set(), set()

    def take_stock():
        assert service.metric("sandboxes") == 30
        processes.update(present := service.descendants())
        for pid in present:
            with suppress(FileNotFoundError, ProcessLookupError):
                cgroups.update(cgroups_of(pid))

    # Each of the first three rounds waits until all of its 30 users hold a sandbox.
    all_thirty = threading.Barrier(30, take_stock, timeout=100)
    folders = "('.', '/tmp', '/dev/shm', os.path.expanduser('~'))"

    def visit(user):
        with service.sandbox() as box:
            ids.add(box.id)
            assert (box.list_files(), box.run("'owner' in dir()").value) == ([], "False")
            box.write_file(f"user-{user}.csv", str(user))
            assert box.run(
                f"import glob, os, subprocess\nowner = {user}\nsubprocess.Popen(['sleep', '600'])\n"
                f"for folder in {folders}: open(f'{{folder}}/user-{user}.csv', 'a').close()"
            ).ok
            if user < 90:
                all_thirty.wait()
            seen = box.run(f"{{n for f in {folders} for n in glob.glob('user-*', root_dir=f)}}")
            assert seen.value == f"{{'user-{user}.csv'}}"
            assert box.read_file(f"user-{user}.csv") == str(user).encode()

    with ThreadPoolExecutor(30) as users:
        list(users.map(visit, range(100)))

    assert (len(ids), service.metric("sandboxes")) == (100, 0)
    assert len({directory.name for directory in cgroups}) >= 90
    service.wait_for("sandboxes_warm", 2)
    eventually(lambda: service.descriptors() <= descriptors)  # one may have been closing then
    spares = service.descendants()
    assert len(spares) == process_count
    assert not any(map(is_running, processes - spares))
    in_spares = {directory for pid in spares for directory in cgroups_of(pid)}
    assert not any(directory.exists() for directory in cgroups - in_spares)

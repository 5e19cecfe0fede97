import gzip
import os
import stat

import httpx
import pytest

from safefetch import AsyncFetcher, Fetcher
from tests.support.origin import BODY, CHUNKED, GZIP, HANG_UP, Repeat, chunk, head, reply

LARGE = bytes(range(256)) * 4000


@pytest.fixture
def download(origins):
    www = origins.start(tls=True)
    with Fetcher(**origins.settings()) as fetcher:
        yield lambda script, *args, **options: fetcher.download(
            www.serve(*script), *args, **options
        )


def test_progress_is_reported(download, tmp_path):
    calls = []
    response = download([reply(LARGE)], tmp_path / "a", progress=lambda *call: calls.append(call))
    assert (response.status_code, (tmp_path / "a").read_bytes()) == (200, LARGE)
    assert len(calls) > 1 and calls == sorted(calls) and calls[-1] == (len(LARGE), len(LARGE))
    download(
        [reply(gzip.compress(LARGE), GZIP)], tmp_path / "a", progress=lambda *c: calls.append(c)
    )
    assert calls[-1] == (len(LARGE), None)


@pytest.mark.parametrize(
    "script",
    [
        [reply(LARGE)[:-12], HANG_UP],
        [head(CHUNKED), Repeat(chunk(LARGE))],
        [reply(status=404)],
        [reply(gzip.compress(LARGE)[:-12], GZIP)],
    ],
    ids=["cut", "too large", "not found", "cut gzip"],
)
def test_a_failure_leaves_things_as_they_were(download, tmp_path, script):
    (tmp_path / "old").write_bytes(b"old")
    for name in ("old", "new"):
        with pytest.raises(httpx.HTTPError):
            download(script, tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old": b"old"}


@pytest.mark.unix
def test_a_link_a_mode_and_a_pipe_stay_what_they_are(download, tmp_path):
    (file := tmp_path / "file").touch()
    file.chmod(0o660)
    (link := tmp_path / "link").symlink_to(file)
    download([reply()], link)
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (
        True,
        BODY,
        0o660,
    )
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        download([reply()], pipe)
        assert reader.read() == BODY and stat.S_ISFIFO(pipe.stat().st_mode)


def test_a_bad_path_is_named(download, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing\W+file"):
        download([reply()], tmp_path / "missing" / "file")


@pytest.mark.anyio
async def test_async_download(origins, tmp_path):
    async with AsyncFetcher(**origins.settings()) as fetcher:
        await fetcher.download(origins.start().serve(reply(LARGE)), tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == LARGE

"""boto3, git and yt-dlp: each recipe, and the way that fails."""

import os
import shutil
import socket
import subprocess

import pytest

from safefetch import check_url
from safefetch.proxy import local_proxy
from tests.support.origin import BODY, redirect, reply


def test_boto3(recipe, public, internal, policy, monkeypatch):
    read_object = recipe("read_object", "boto3")
    monkeypatch.setenv("NO_PROXY", internal.address)
    assert read_object(public.url, "id", "secret", "bucket", "key", policy) == BODY
    with pytest.raises(pytest.importorskip("botocore.exceptions").ClientError, match="403"):
        read_object(internal.url, "id", "secret", "bucket", "key", policy)
    assert (public.requests[0].target, internal.connections) == ("/bucket/key", 0)


def test_boto3_lets_no_proxy_override_the_variables(internal, policy, monkeypatch):
    boto3 = pytest.importorskip("boto3")
    keys = {"aws_access_key_id": "id", "aws_secret_access_key": "secret"}
    with local_proxy(policy) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", internal.address)
        s3 = boto3.client("s3", endpoint_url=internal.url, **keys)
        assert s3.get_object(Bucket="bucket", Key="key")["Body"].read() == BODY


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """One commit, in the form that any web server can serve."""
    if shutil.which("git") is None:
        pytest.skip("git is not installed")
    # A configuration that turns the proxy off, which the recipe must override.
    (config := tmp_path / "config").write_text(
        "[http]\nproxy =\n[user]\nname = A\nemail = a@a.test\n"
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (folder := tmp_path / "source").mkdir()
    (folder / "file").write_bytes(BODY)
    for command in ("init -q", "add file", "commit -qm one", "update-server-info"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder / ".git"


def test_git(recipe, public, internal, policy, repository, tmp_path):
    clone = recipe("clone")
    public.default = [reply(status=404)]
    for file in filter(os.path.isfile, repository.rglob("*")):
        public.serve(reply(file.read_bytes()), path=f"/repo/{file.relative_to(repository)}")
    clone(public.url + "/repo", tmp_path / "copy", policy)
    assert (tmp_path / "copy/file").read_bytes() == BODY
    public.serve(redirect(internal.url + "/info/refs?service=git-upload-pack"), path="/x/info/refs")
    for url in (
        internal.url,
        public.url + "/x",
        internal.url.replace("http", "git") + "/x",
        repository,
    ):
        with pytest.raises(subprocess.CalledProcessError):
            clone(url, tmp_path / "refused", policy)
    assert internal.connections == 0


def test_git_uses_no_proxy_for_other_protocols(origins, policy, repository, tmp_path):
    with local_proxy(policy) as proxy, socket.create_server((origins.INTERNAL, 0)) as internal:
        internal.settimeout(30)
        url, env = "git://{}:{}/x".format(*internal.getsockname()), os.environ | proxy.env
        with subprocess.Popen(["git", "ls-remote", url], env=env), internal.accept()[0] as client:
            assert client.recv(100)
        subprocess.run(["git", "clone", repository, tmp_path / "copy"], env=env, check=True)
    assert (tmp_path / "copy/file").read_bytes() == BODY


def page_with_video(page_host, video_host):
    video = video_host.serve(reply(BODY, "Content-Type: video/mp4"), path="/video.mp4")
    html = f"<html><title>A</title><video src='{video}'></video></html>".encode()
    return page_host.serve(reply(html, "Content-Type: text/html"))


def test_yt_dlp(recipe, public, internal, policy, tmp_path, monkeypatch):
    download_video, yt_dlp = recipe("download_video", "yt_dlp"), pytest.importorskip("yt_dlp")
    monkeypatch.setenv("no_proxy", internal.address)
    download_video(page_with_video(public, public), str(tmp_path / "good"), policy)
    assert [file.read_bytes() for file in (tmp_path / "good").iterdir()] == [BODY]
    url = page_with_video(public, internal)
    stream = f"<video src='{internal.url.replace('http', 'rtmp')}/live'></video>".encode()
    for start, why in [(url, "403"), (public.serve(reply(stream)), "format is not available")]:
        with pytest.raises(yt_dlp.DownloadError, match=why):
            download_video(start, str(tmp_path / "refused"), policy)
    assert internal.connections == 0
    check_url(url, policy=policy)
    yt_dlp.YoutubeDL({"paths": {"home": str(tmp_path / "stock")}}).download([url])
    assert internal.requests

"""A model with `download`: the installed app fetches, verifies and keeps it."""

import hashlib
import io
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from hatch_weights import WeightsError
from hatch_weights._sources.downloads import check_served
from tests.support import models, needs
from tests.support.apps import App, call, members, python, snapshot, unpack

LOAD = """
import sys, time
from my_app._weights import WeightsError, load
sleep = time.sleep
time.sleep = lambda seconds: sleep(min(seconds, 0.02))  # Shortens the pauses between retries.
try:
    print(bytes(load("voice").view("voice.json")).decode())
except WeightsError as error:
    sys.exit(f"WeightsError: {error}")
"""


@dataclass
class Release:
    """A built app, installed in `site`, and its model wheel, which the server serves at `path`."""

    app_wheel: Path
    model_wheel: Path
    site: Path
    path: str
    url: str

    def load(self, before="", **more):
        return python(f"{before}\n{LOAD}", path=self.site, **more)

    def failure(self, before="", **more):
        """The error of a `load` that must fail, name the address and offer a safe command."""
        error = self.load(before, ok=False, **more).stderr.partition("WeightsError: ")[2]
        assert re.findall(r"pip install (\S+)", error) == [f'"{self.url}"']
        return error

    def command(self, *arguments, env=None, **more):
        env = {"PYTHONPATH": self.site, **(env or {})}
        return call(sys.executable, "-m", "my_app._weights", *arguments, env=env, **more).output

    def pin(self):
        listing = json.loads((self.site / "my_app/_weights/manifest.json").read_bytes())
        return listing["models"]["voice"]["wheel"]

    def info(self):
        return json.loads(self.command("info", "--json"))["models"][0]


@pytest.fixture
def publish(tmp_path, server):
    app = App.bare(tmp_path / "project")
    app.write(
        "models.yaml",
        f"""
        policy: {{threshold: 100kB}}
        models:
          voice:
            source: voice.onnx
            files: [voice.json]
            wheel: my-app-voice
            download: {server.url}/models/
        """,
    )

    def publish(seed=1, site="site"):
        models.save(models.mlp(500, 500, seed=seed), app.root / "voice.onnx")
        app.write("voice.json", f"voice {seed}")
        shutil.rmtree(app.root / "dist", ignore_errors=True)
        shutil.rmtree(tmp_path / site, ignore_errors=True)
        app.build("-t", "wheel")
        wheel, model_wheel = app.artifact("my_app-*.whl"), app.artifact("my_app_voice-*.whl")
        server.files[path := f"/models/{model_wheel.name}"] = model_wheel.read_bytes()
        return Release(wheel, model_wheel, unpack(wheel, tmp_path / site), path, server.url + path)

    publish.app = app
    return publish


@pytest.fixture
def release(publish):
    return publish()


def copies_in(folder):
    """How many times the model's megabyte lies in a folder."""
    return round(sum(p.stat().st_size for p in folder.rglob("*") if p.is_file()) / 1e6)


def repacked(release, change, method=zipfile.ZIP_DEFLATED):
    """The model wheel as a valid zip, after `change` has edited the dict of its members."""
    change(files := members(release.model_wheel))
    with zipfile.ZipFile(output := io.BytesIO(), "w", method) as archive:
        for name, body in files.items():
            archive.writestr(name, body)
    return output.getvalue()


def age(folder, days):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - days * 86400,) * 2)


@pytest.mark.windows
def test_the_first_load_downloads_and_later_ones_do_not(release, server, cache):
    first = release.load()
    assert first.stdout == "voice 1\n"
    (line,) = first.stderr.splitlines()
    assert release.url in line
    assert re.search(r"\d [kM]B", line)
    assert copies_in(cache) == 1
    assert release.load().output == "voice 1\n"
    assert len(server.requests) == 1


def test_a_session_gives_the_sources_answers(release, publish):
    code = """
        import sys, numpy, onnxruntime
        from my_app._weights import load
        feed = {"x": numpy.linspace(-1, 1, 500, dtype="f")[None]}
        sessions = load("voice").session(), onnxruntime.InferenceSession(sys.argv[1])
        numpy.testing.assert_allclose(*(s.run(None, feed)[0] for s in sessions), atol=1e-5)
    """
    python(code, publish.app.root / "voice.onnx", path=release.site)


def test_only_a_download_imports_the_network(release, server):
    report = "import sys; print({'http.client', 'ssl', 'urllib.request'} & set(sys.modules))"
    code = f"import my_app._weights as w; print(w.names()); {report}"
    assert python(code, path=release.site).output == "['voice']\nset()\n"
    assert server.requests == []
    release.load()
    assert python(f"{LOAD}\n{report}", path=release.site).output == "voice 1\nset()\n"


def test_sharing_another_model_downloads_nothing(release, publish, server):
    code = """
        import sys, onnxruntime, my_app._weights as weights
        weights.share()
        onnxruntime.InferenceSession(sys.argv[1])
    """
    python(code, publish.app.root / "voice.onnx", path=release.site)
    assert server.requests == []


def test_the_installed_model_wheel_is_used_if_it_is_the_right_one(publish, server):
    old = shutil.copy(publish(1).model_wheel, publish.app.root / "old.zip")
    release = publish(2)
    unpack(release.model_wheel, release.site)
    assert release.load().output == "voice 2\n"
    assert release.info()["download"]["present"]
    assert server.requests == []
    unpack(old, release.site)
    assert release.load().stdout == "voice 2\n"


def test_a_release_of_code_alone_downloads_nothing(release, publish, server):
    release.load()
    publish.app.edit("pyproject.toml", '"1.0"', '"1.1"')
    publish.app.edit("models.yaml", "/models/", "/moved/")
    assert publish().load().output == "voice 1\n"
    assert len(server.requests) == 1


@pytest.mark.windows
def test_workers_that_start_together_download_once(release, server):
    server.faults[release.path] = [("held", go := threading.Event())]
    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(release.load) for _ in range(4)]
        while not server.requests and not workers[0].done():
            time.sleep(0.05)
        time.sleep(0.5)
        go.set()
    assert [worker.result().stdout for worker in workers] == ["voice 1\n"] * 4
    assert len(server.requests) == 1


def test_cut_and_stalled_connections_resume_through_a_redirect(release, server):
    server.files["/blob"] = server.files.pop(release.path)
    server.faults[release.path] = [("redirect", "/blob")] * 3
    server.faults["/blob"] = [("cut", 1000), ("stall", 500)]
    assert release.load(env={"HATCH_WEIGHTS_TIMEOUT": 1}).stdout == "voice 1\n"
    ranges = [headers["Range"] for path, headers in server.requests if path == "/blob"]
    assert ranges == [None, "bytes=1000-", "bytes=1500-"]


@pytest.mark.windows
@pytest.mark.parametrize("was_wrong", [False, True])
def test_the_next_start_resumes_what_a_killed_one_left(was_wrong, release, server, cache):
    body = server.files[release.path]
    server.files[release.path] = bytes(len(body)) if was_wrong else body
    server.faults[release.path] = [("stall", 600_000)]
    env = {**os.environ, "PYTHONPATH": str(release.site)}
    with subprocess.Popen([sys.executable, "-c", LOAD], env=env) as worker:
        while worker.poll() is None and not any(
            path.stat().st_size == 600_000 for path in cache.rglob("*")
        ):
            time.sleep(0.05)
        worker.kill()
    server.files[release.path] = body
    assert release.load().stdout == "voice 1\n"
    ranges = [headers["Range"] for _, headers in server.requests]
    assert ranges == [None, "bytes=600000-"] + [None] * was_wrong
    assert copies_in(cache) == 1


def test_a_start_that_was_killed_while_unpacking_is_not_downloaded_again(release, server, cache):
    kill = """if True:
        import os, sys
        def die(event, arguments):
            if event == "open" and str(arguments[0]).endswith("voice.json"):
                os._exit(1)
        sys.addaudithook(die)
    """.rstrip()
    release.load(kill, ok=False)
    size = len(server.files[release.path])
    assert release.load().stdout == "voice 1\n"
    assert [headers["Range"] for _, headers in server.requests] == [None, f"bytes={size}-"]
    assert copies_in(cache) == 1


def member(files, ending):
    return next(name for name in files if name.endswith(ending))


def change_a_file(files):
    files[member(files, "voice.json")] = b"voice 9"


def change_a_file_and_its_hash(files):
    old, new = (hashlib.sha256(text).hexdigest().encode() for text in (b"voice 1", b"voice 9"))
    files[name] = files[name := member(files, "manifest.json")].replace(old, new)
    change_a_file(files)


def drop_a_file(files):
    del files[member(files, "voice.json")]


@pytest.mark.parametrize("change", [change_a_file, change_a_file_and_its_hash, drop_a_file])
def test_other_content_is_refused_and_not_kept(change, release, server, cache):
    body, server.files[release.path] = server.files[release.path], repacked(release, change)
    assert "not the model wheel that the app was built with" in release.failure()
    assert copies_in(cache) == 0
    server.files[release.path] = body
    assert release.load().stdout == "voice 1\n"


def test_nothing_but_the_manifests_files_is_written(release, server, tmp_path):
    def add(files):
        package = member(files, "__init__.py").partition("/")[0]
        for name in ("stray.pth", "../stray", f"{package}/stray.py", f"{package}/voice/stray"):
            files[name] = b"raise SystemExit"

    server.files[release.path] = repacked(release, add)
    assert release.load().stdout == "voice 1\n"
    assert list(tmp_path.rglob("stray*")) == list(tmp_path.glob("cache/**/*.py")) == []


@pytest.mark.parametrize("name", ["voice.json", "manifest.json"])
def test_a_member_that_inflates_too_far_is_not_written(name, release, server):
    def inflate(files):
        files[member(files, name)] = bytes(20_000_000)

    server.files[release.path] = repacked(release, inflate)
    assert f"{name} is too large" in release.failure()


def test_a_compression_that_could_exhaust_memory_is_refused(release, server):
    server.files[release.path] = repacked(release, lambda _: None, zipfile.ZIP_LZMA)
    assert "wrongly compressed" in release.failure()


def test_any_wrong_byte_is_refused_or_harmless(release, server):
    pin, body = release.pin(), server.files[release.path]
    check_served(pin)
    generator, middle = random.Random(0), len(body) // 2
    directory = body.index(b"PK\1\2", len(body) - 2000)
    refused = set()
    for at in [middle, *generator.sample(range(directory, len(body)), 25)]:
        server.files[release.path] = body[:at] + bytes([body[at] ^ 0xFF]) + body[at + 1 :]
        try:
            check_served(pin)
        except WeightsError as error:
            refused |= {at} if "not the model wheel" in str(error) else pytest.fail(str(error))
    assert {middle} < refused


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ([404], "HTTP 404"),
        ([503] * 5, "HTTP 503"),
        ([("endless",)], "longer than"),
    ],
)
def test_a_failed_download_names_the_way_out_and_a_later_one_works(
    faults, cause, release, server, cache
):
    server.faults[release.path] = list(faults)
    assert cause in release.failure()
    assert copies_in(cache) == 0
    assert release.load().stdout == "voice 1\n"


def test_a_reply_that_announces_a_longer_file_is_cut_off_at_once(release, server):
    server.files[release.path] = bytes(release.pin()["download"]["size"] + 1)
    server.faults[release.path] = [("cut", 1000)]
    assert "longer than" in release.failure()
    assert len(server.requests) == 1
    with pytest.raises(WeightsError, match="longer than"):
        check_served(release.pin())


def test_the_offered_command_has_nothing_that_a_shell_expands(publish):
    publish.app.edit("models.yaml", "/models/", "/$HOME/`id`/")
    error = publish().load(env={"HATCH_WEIGHTS_OFFLINE": 1}, ok=False).stderr
    assert "/%24HOME/%60id%60/" in error.partition("pip install")[2]


def test_no_network_is_reported(release):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "refused" in release.failure(env={"http_proxy": proxy})


@needs.rlimits
@pytest.mark.parametrize("room", [500_000, 999_000], ids=["downloading", "unpacking"])
def test_a_full_disk_is_reported_and_not_left_full(room, release, server, cache):
    server.files[release.path] = repacked(release, lambda _: None)
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    assert "File too large" in release.failure(limit)
    assert copies_in(cache) == 0
    assert release.load().stdout == "voice 1\n"


def test_a_disk_that_is_too_small_is_reported_before_any_request(release, server):
    small = (
        "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=1500000)"
    )
    assert "free" in release.failure(small)
    assert server.requests == []


def test_the_earlier_model_makes_room_on_a_small_disk(publish, cache):
    publish(1).load()
    small = f"""if True:
        import pathlib, shutil, types
        used = lambda: sum(p.stat().st_size for p in pathlib.Path({str(cache)!r}).rglob("*.data"))
        shutil.disk_usage = lambda _: types.SimpleNamespace(free=2_700_000 - used())
    """.rstrip()
    assert publish(2).load(small).stdout == "voice 2\n"


@pytest.mark.windows
def test_an_unwritable_cache_is_reported(release, cache):
    cache.write_text("A file is in the way.")
    assert "HATCH_WEIGHTS_CACHE_DIR" in release.failure()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_a_cache_that_others_can_write_is_not_trusted(release, cache):
    release.load()
    for folder in cache.iterdir():
        folder.chmod(0o777)
    assert "Another user can write" in release.failure()


def test_offline_makes_no_request_and_uses_what_prepare_fetched(release, server):
    offline = {"HATCH_WEIGHTS_OFFLINE": 1}
    assert "HATCH_WEIGHTS_OFFLINE" in release.failure(env=offline)
    release.command("prepare", env=offline, ok=False)
    assert server.requests == []
    release.command("prepare", env={"HATCH_WEIGHTS_OFFLINE": "false"})
    assert release.load(env=offline).output == "voice 1\n"


def test_a_prepared_cache_works_read_only_and_elsewhere(release, server, cache, tmp_path):
    release.command("prepare")
    release.site = release.site.rename(tmp_path / "another site")
    age(cache, 100)
    # Modes do not stop root, so each call that would write fails as on a read-only mount.
    read_only = f"""if True:
        import os, sys
        def refuse(event, arguments):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_write or event in ("os.mkdir", "os.utime", "os.rename", "os.remove"):
                if str(arguments[0]).startswith({str(cache)!r}):
                    raise OSError(30, "Read-only file system")
        sys.addaudithook(refuse)
    """.rstrip()
    assert release.load(read_only).output == "voice 1\n"
    assert len(server.requests) == 1


@pytest.mark.windows
def test_info_verify_and_clear_never_download(release, server, cache):
    assert "not downloaded" in release.command("info")
    assert release.url in release.command("info")
    assert not release.info()["download"]["present"]
    release.command("verify")
    release.command("clear")
    assert server.requests == []
    server.faults[release.path] = [("cut", 600_000), 404]
    release.failure()
    release.command("clear")
    assert copies_in(cache) == 0
    release.command("prepare")
    assert release.info()["download"]["present"]
    assert release.command("verify") == "voice: ok\n"
    release.command("clear")
    assert copies_in(cache) == 0
    release.load()
    release.command("clear", "--all")
    assert copies_in(cache) == 0


def test_a_download_that_lost_a_file_or_its_manifest_is_fetched_again(release, cache):
    release.load()
    next(cache.rglob("voice.json")).unlink()
    assert release.load().stdout == "voice 1\n"
    listing = next(cache.rglob("manifest.json"))
    listing.write_bytes(listing.read_bytes().replace(b"voice.json", b"voice.jsom"))
    assert release.load().stdout == "voice 1\n"


@pytest.mark.parametrize("content", [b"voice 7", b"cut"])
def test_verify_removes_a_download_that_has_rotted(content, release, cache):
    release.load()
    next(cache.rglob("voice.json")).write_bytes(content)
    assert "is damaged" in release.command("verify", ok=False)
    assert release.load().stdout == "voice 1\n"


def test_half_a_download_from_months_ago_is_no_obstacle(release, server, cache):
    server.faults[release.path] = [("cut", 600_000), 404]
    release.failure()
    age(cache, 100)
    assert release.load().stdout == "voice 1\n"


def test_the_earlier_model_goes_after_a_rolling_restart(publish, cache):
    env = {**os.environ, "PYTHONPATH": str(publish(1).site)}
    command = [sys.executable, "-uc", f"{LOAD}\nsys.stdin.read()"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as old:
        old.stdout.readline()
        (new := publish(2)).load()
        assert copies_in(cache) == 2
    new.load()
    assert copies_in(cache) == 1


def test_clear_removes_the_download_of_the_previous_version(publish, cache):
    publish(1).load()
    publish(2).command("clear")
    assert copies_in(cache) == 0


def test_clear_leaves_nothing_of_two_models_in_one_wheel(publish, server, cache):
    models.save(models.mlp(500, 500, seed=5), publish.app.root / "other.onnx")
    entry = f"{{source: other.onnx, wheel: my-app-voice, download: '{server.url}/models/'}}"
    publish.app.edit("models.yaml", "models:\n", f"models:\n  other: {entry}\n")
    release = publish()
    release.command("prepare")
    assert len(server.requests) == 1
    release.command("clear")
    assert copies_in(cache) == 0


def test_an_images_cache_is_the_same_on_every_host(release, server, tmp_path):
    code = """
        import os, runpy, sys
        os.environ["COMPUTERNAME"] = host = sys.argv.pop()
        if sys.platform != "win32":
            system = os.uname()
            os.uname = lambda: os.uname_result([system[0], host, *system[2:]])
        runpy.run_module("my_app._weights", run_name="__main__")
    """
    server.faults[release.path] = [("cut", 1000)]
    for host in "xy":
        env = {"HATCH_WEIGHTS_CACHE_DIR": tmp_path / host}
        for command in ("prepare", "path"):
            python(code, command, "voice", host, path=release.site, env=env)
    assert snapshot(tmp_path / "x") == snapshot(tmp_path / "y") != {}


def test_an_upgrade_removes_the_earlier_model_unless_another_install_has_it(publish, cache):
    publish(1).load()
    other = publish(1, "other site")
    other.load()
    publish(2).load()
    assert copies_in(cache) == 2
    assert other.load(env={"HATCH_WEIGHTS_OFFLINE": 1}).stdout == "voice 1\n"
    publish(2, "other site").load()
    assert copies_in(cache) == 1


@pytest.mark.parametrize("is_zipped", [False, True])
def test_age_removes_a_download_only_once_its_app_is_gone(is_zipped, publish, cache, tmp_path):
    idle = publish(1, "idle")
    if is_zipped:
        idle.site = Path(shutil.copy(idle.app_wheel, tmp_path))
    idle.load()
    age(cache, 400)
    publish(2).load()
    assert copies_in(cache) == 2
    idle.site.rename(tmp_path / "uninstalled")
    age(cache, 400)
    publish(3).load()
    assert copies_in(cache) == 1


def test_a_running_process_keeps_its_model(release):
    clear = """
import subprocess
done = subprocess.run([sys.executable, "-m", "my_app._weights", "clear"], capture_output=True)
print(b"is in use" in done.stderr)
"""
    assert python(LOAD + clear, path=release.site).stdout == "voice 1\nTrue\n"


def test_a_damaged_download_is_replaced_while_a_process_uses_it(release):
    damage = """
listing = load("voice").path.parents[1] / "manifest.json"
listing.write_bytes(listing.read_bytes().replace(b"voice.json", b"voice.jsom"))
"""
    assert python(LOAD + damage + LOAD, path=release.site).stdout == "voice 1\n" * 2


def test_an_app_with_no_stderr_downloads(release):
    assert release.load("import sys; sys.stderr = None").output == "voice 1\n"


@needs.terminals
def test_a_terminal_shows_progress(release):
    screen, terminal = os.openpty()
    env = {**os.environ, "PYTHONPATH": str(release.site)}
    subprocess.run([sys.executable, "-c", LOAD], stderr=terminal, env=env, check=True)
    assert re.search(rb"100%", os.read(screen, 65536))


def test_memory_does_not_grow_with_the_model(publish):
    publish.app.write("large.bin", "")
    os.truncate(publish.app.root / "large.bin", 40_000_000)
    publish.app.edit("models.yaml", "[voice.json]", "[voice.json, large.bin]")
    publish.app.edit("models.yaml", "100kB}", "100kB, compression: store}")
    report = "print(tracemalloc.get_traced_memory()[1])"
    done = python(f"import tracemalloc; tracemalloc.start(){LOAD}{report}", path=publish().site)
    assert int(done.stdout.split()[-1]) < 20_000_000

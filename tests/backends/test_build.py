"""Building libraries, and the cache that they go into."""

import os
import stat
import subprocess
import sys
import time

import pytest
import torch
from support import Clip, Spike, capture, rand

import gradwright as gw
from gradwright._backends.native.host.generate import generate
from gradwright._backends.native.libraries import build
from gradwright._backends.native.libraries.cache import entry
from gradwright._cli import main


def test_a_missing_compiler_says_what_to_install(cache, library, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(gw.GradwrightError, match=r"(?s)not found.*apt install g\+\+"):
        build.function_binary(library)


def test_a_failing_compiler_is_quoted_and_leaves_nothing(cache, library, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler("echo 'error: no such option' >&2; exit 1"))
    with pytest.raises(gw.GradwrightError, match=r"(?s)no such option.*Install a C\+\+20 compiler"):
        build.function_binary(library)
    assert not list(cache.glob("*/libSpike*.so"))


def test_a_cache_that_cannot_be_made_is_named(library, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(gw.GradwrightError, match="Set GRADWRIGHT_CACHE_DIR"):
        build.function_binary(library)


def test_portable_needs_no_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", "none")
    assert gw.script(lambda x: Spike.apply(x), rand(3))(torch.ones(2)).tolist() == [1, 1]


def test_a_full_disk_is_named(cache, library, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler("echo 'ld: final link failed: No space left on device' >&2; exit 1"))
    with pytest.raises(gw.GradwrightError, match=r"(?s)No space left on device.*that has room"):
        build.function_binary(library)


@pytest.mark.parametrize("damage", [lambda data: data[:2000], lambda data: data[:-1] + b"!", lambda data: b""])
@pytest.mark.parametrize("suffix", ["", ".sha256"])
def test_a_damaged_entry_is_built_again(cache, damage, suffix):
    def make(folder):
        (folder / "libone.so").write_bytes(b"x" * 4000)
        built.append(True)

    built = []
    path = entry("gradwright_runtime_0", "libone.so", make)
    file = path.with_name(path.name + suffix)
    file.write_bytes(damage(file.read_bytes())[: 2000 if not suffix else 63])
    for _ in range(2):
        assert entry("gradwright_runtime_0", "libone.so", make).read_bytes() == b"x" * 4000
    assert len(built) == 2


KILLED = """
import os, signal, sys
from gradwright._backends.native.libraries import cache

def die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)

def make(folder):
    (folder / "libone.so").write_bytes(b"half")
    if sys.argv[1] == "compiling":
        die()
    (folder / "libone.so").write_bytes(b"whole")

if sys.argv[1] == "renaming":
    os.replace = die
if sys.argv[1] == "tidying":
    cache.shutil.rmtree = die
cache.entry("gradwright_runtime_0", "libone.so", make)
"""


@pytest.mark.parametrize("stage", ["compiling", "renaming", "tidying"])
def test_the_next_build_recovers_from_one_that_was_killed(cache, stage):
    assert subprocess.run([sys.executable, "-c", KILLED, stage]).returncode == -9
    path = entry("gradwright_runtime_0", "libone.so", lambda folder: (folder / "libone.so").write_bytes(b"whole"))
    assert path.read_bytes() == b"whole"
    assert stage == "tidying" or not [item for item in path.parent.iterdir() if item.is_dir()]


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GRADWRIGHT_CACHE_MB", "1")

    def use(name, hours_ago=0):
        path = entry("gradwright_runtime_0", name, lambda folder: (folder / name).write_bytes(bytes(300_000)))
        os.utime(path, (time.time() - 3600 * hours_ago,) * 2)

    def names():
        return sorted(path.stem for path in tmp_path.rglob("*.so"))

    for age, name in enumerate(["libc.so", "libb.so", "liba.so"], 1):
        use(name, age)
    use("liba.so")
    use("libd.so")
    assert names() == ["liba", "libc", "libd"]
    use("libe.so")
    use("libf.so")
    assert names() == ["liba", "libd", "libe", "libf"], "what may be in use stays"
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700


def test_a_cache_that_anyone_can_write_to_is_refused(cache, library):
    (cache / library.runtime.name).chmod(0o777)
    with pytest.raises(gw.GradwrightError, match="any user could have put libraries"):
        build.function_binary(library)


def test_the_command_shows_the_cache_and_clears_only_ours(cache, capsys, monkeypatch):
    build.function_binary(generate(capture(Clip, rand(3)).programs[0]))
    (cache / "notes.txt").touch()
    assert main(["cache"]) == 0
    shown = capsys.readouterr().out
    assert f"{cache}: 2 libraries" in shown and "of 500 MB" in shown and "libClip_" in shown
    assert main(["cache", "--clear"]) == 0
    assert os.listdir(cache) == ["notes.txt"]
    monkeypatch.setenv("GRADWRIGHT_CACHE_MB", "lots")
    assert main(["cache"]) == 2

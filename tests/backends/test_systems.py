"""Building for macOS, as far as another system can show that. Nothing that is built here is run."""

import importlib.util
import shutil
import struct
import subprocess
import sys

import pytest
from support import Clip, capture, rand

import gradwright as gw
from gradwright._backends.native.host.generate import generate
from gradwright._backends.native.libraries import build, loading
from gradwright._backends.native.libraries.flags import FUNCTION_FLAGS, RUNTIME_FLAGS, SYSTEMS
from gradwright._formats import ops_folder

MACOS = SYSTEMS["darwin"]
LOADS, OWN_NAME, SEARCH_PATH = 0xC, 0xD, 0x8000001C


def load_commands(path):
    """The names in a Mach-O library, by their kind."""
    data, found = path.read_bytes(), {LOADS: [], OWN_NAME: [], SEARCH_PATH: []}
    assert data[:4] == b"\xcf\xfa\xed\xfe"
    start = 32
    for _ in range(struct.unpack_from("<I", data, 16)[0]):
        kind, size, offset = struct.unpack_from("<III", data, start)
        if kind in found:
            found[kind].append(data[start + offset : start + size].rstrip(b"\0").decode())
        start += size
    return found


def assert_finds_its_runtime(folder, library):
    commands, runtime = load_commands(folder / library.file_name), f"@rpath/{library.runtime.file_name}"
    assert load_commands(folder / library.runtime.file_name)[OWN_NAME] == [runtime]
    assert runtime in commands[LOADS] and "@loader_path" in commands[SEARCH_PATH]


def test_macos_gets_its_own_link_flags(cache, library, monkeypatch, compiler, tmp_path):
    monkeypatch.setenv("CXX", compiler(f'echo "$@" > "{tmp_path}/arguments"; exit 1'))
    monkeypatch.setitem(SYSTEMS, sys.platform, MACOS)
    with pytest.raises(gw.GradwrightError, match="failed to build"):
        build.function_binary(library)
    arguments = (tmp_path / "arguments").read_text()
    assert f"-dynamiclib -Wl,-install_name,@rpath/{library.file_name} -Wl,-rpath,@loader_path" in arguments
    assert not any(flag in arguments for flag in ("-soname", "-l:", "$ORIGIN"))


def test_another_system_is_refused(cache, library, monkeypatch):
    monkeypatch.delitem(SYSTEMS, sys.platform)
    with pytest.raises(gw.GradwrightError, match=r'(?s)Linux and macOS only.*backend="portable"'):
        build.function_binary(library)


def test_the_cmake_file_has_the_flags_of_every_system(library):
    loading.load(library)
    text = ops_folder.contents([library.operator])["CMakeLists.txt"].decode()
    assert " ".join(RUNTIME_FLAGS) in text and " ".join(FUNCTION_FLAGS) in text
    assert all(system.own_name in text and system.own_folder in text for system in SYSTEMS.values())


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="zig has the headers of macOS")
def test_the_sources_compile_and_link_for_macos(tmp_path):
    """With clang, libc++ and Apple's C headers. Torch's libraries are for this host, so those are left out."""
    library = generate(capture(Clip, rand(3)).programs[0])
    for name, text in (*library.runtime.files, ("function.cpp", library.source)):
        (tmp_path / name).write_text(text)

    def cross(arguments, output):
        kept = [each for each in arguments if each not in ("-ltorch_cpu", "-lc10") and not each.startswith("-L")]
        command = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", *kept, "-o", output]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    runtime = library.runtime.file_name
    cross([*build.runtime_arguments(library.runtime, MACOS), "-Wl,-undefined,dynamic_lookup"], runtime)
    cross(build.function_arguments(library, tmp_path / runtime, MACOS), library.file_name)
    assert_finds_its_runtime(tmp_path, library)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("clang++") and shutil.which("ld.lld")), reason="it needs clang and lld")
def test_the_cmake_file_links_for_macos(library, tmp_path):
    """With empty sources and a stand-in for torch."""
    loading.load(library)
    (tmp_path / "CMakeLists.txt").write_bytes(ops_folder.contents([library.operator])["CMakeLists.txt"])
    (tmp_path / "TorchConfig.cmake").write_text("add_library(torch INTERFACE)")
    (tmp_path / library.runtime.name).mkdir()
    (tmp_path / library.runtime.name / "runtime.cpp").touch()
    (tmp_path / f"{library.stem}.cpp").touch()
    settings = {
        "SYSTEM_NAME": "Darwin",
        "SYSTEM_VERSION": "20",
        "CXX_COMPILER": "clang++",
        "CXX_COMPILER_TARGET": "arm64-apple-macos11",
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "SHARED_LINKER_FLAGS": "-fuse-ld=lld -nostdlib",
        "INSTALL_NAME_TOOL": "true",
    }
    configure = [
        "-S",
        ".",
        "-B",
        "built",
        f"-DTorch_DIR={tmp_path}",
        *(f"-DCMAKE_{k}={v}" for k, v in settings.items()),
    ]
    for arguments in (configure, ["--build", "built"]):
        done = subprocess.run([sys.executable, "-m", "cmake", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert_finds_its_runtime(tmp_path / "built", library)

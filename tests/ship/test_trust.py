"""What `gw.load` and `inspect` make of files that are damaged, or are not what was shipped."""

import hashlib
import json
import shutil
import struct
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Clip, Net, rand, run_python

import gradwright as gw
from gradwright._backends.native.libraries import loading
from gradwright._formats.manifest import read_manifest
from gradwright._ship.inspect import describe_file


@pytest.fixture(scope="module", params=[".pt", ".pt2"])
def original(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("shipped") / f"model{request.param}"
    gw.save((gw.script if request.param == ".pt" else gw.export)(Net(Clip), rand(2, 4)), path)
    return path


@pytest.fixture
def path(original, tmp_path, monkeypatch):
    """A copy, for a process that has none of its operators and no compiler."""
    monkeypatch.setattr(loading, "_loaded", {})
    monkeypatch.setenv("CXX", "none")
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(tmp_path / "empty"))
    return shutil.copytree(original.parent, tmp_path / "copy") / original.name


def swap(path, pattern):
    """Changes a file of the folder, and its hash in the manifest to match."""
    (file,), manifest = Path(f"{path}.ops").glob(pattern), read_manifest(path)
    file.write_bytes(file.read_bytes() + b"\n")
    manifest["sha256"][file.name] = hashlib.sha256(file.read_bytes()).hexdigest()
    file.with_name("manifest.json").write_text(json.dumps(manifest))


def test_a_library_that_the_model_was_not_saved_with_is_not_loaded(path):
    swap(path, "libClip*.so")
    with pytest.raises(gw.GradwrightError, match=r"not the library that the model was saved with.*was not found"):
        gw.load(path)


def test_a_source_that_the_model_was_not_saved_with_is_not_built(path):
    swap(path, "Clip*.cpp")
    with pytest.raises(gw.GradwrightError, match=r"\.cpp is missing, damaged, or not the file that model"):
        gw.load(path)


def test_a_library_outside_the_folder_is_not_loaded(path):
    (library,) = Path(f"{path}.ops").glob("libClip*.so")
    library.symlink_to(library.rename(path.with_name(library.name)))
    with pytest.raises(gw.GradwrightError, match="a link that leads out of the folder"):
        gw.load(path)


def test_a_damaged_weight_is_noticed(path):
    with zipfile.ZipFile(path) as archive:
        start = next(info for info in archive.infolist() if info.file_size == 8 * 4 * 4).header_offset
    data = bytearray(path.read_bytes())
    data[start + 30 + sum(struct.unpack_from("<HH", data, start + 26))] ^= 1
    path.write_bytes(data)
    with pytest.raises(gw.GradwrightError, match=r"is damaged: the checksum of .* is wrong"):
        gw.load(path)


def test_inspect_runs_none_of_the_file_s_code(path):
    code = """
    import sys, gradwright._cli as cli
    events = set()
    sys.addaudithook(lambda event, args: events.add(event))
    cli.main(["inspect", sys.argv[1]])
    print(events & {"ctypes.dlopen", "pickle.find_class", "subprocess.Popen"}, "torch" in sys.modules)
    """
    assert run_python(code, path).endswith("\nset() False\n")


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["../x", "/x", "a/../../x", "x\n"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


def mutated(data, value):
    """`value`, with one of its parts replaced or removed."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 4)) == 4:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if data.draw(st.integers(0, 5)) == 5:
        del value[key]
    else:
        value[key] = mutated(data, value[key])
    return value


def test_any_manifest_is_read_or_gets_our_error(original, tmp_path):
    path = shutil.copytree(original.parent, tmp_path / "copy") / original.name
    file = Path(f"{path}.ops/manifest.json")
    text = file.read_text()

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.data())
    def check(data):
        changed = json.dumps(mutated(data, json.loads(text))).encode()
        file.write_bytes(data.draw(st.sampled_from([changed] * 5 + [changed[:-3], b"\xff" + changed, b"[" * 100_000])))
        try:
            list(describe_file(path))
            manifest = read_manifest(path)
        except gw.GradwrightError:
            return
        for name in (*manifest["libraries"], *manifest["sha256"], *(e["library"] for e in manifest["operators"])):
            assert (file.parent / name).resolve().is_relative_to(file.parent.resolve())

    check()


def test_any_damage_to_a_model_file_gets_our_error_or_is_harmless(original, tmp_path):
    path = shutil.copytree(original.parent, tmp_path / "copy") / original.name
    whole, expected = path.read_bytes(), list(describe_file(path))

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(whole) - 1), st.binary(min_size=1, max_size=4), st.booleans())
    def check(back, noise, cut):
        place = len(whole) - 1 - back
        path.write_bytes(whole[:place] + noise + (b"" if cut else whole[place + len(noise) :]))
        try:
            assert list(describe_file(path)) == expected
        except gw.GradwrightError as error:
            assert "damaged" in str(error)

    check()

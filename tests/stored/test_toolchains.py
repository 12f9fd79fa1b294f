"""Native files outlive the torch, the C library and the gradwright that built them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from stored_models import Bounded
from support import Clip, Net, assert_equal, run_python

from gradwright._backends.native.libraries.library import Library, Runtime
from gradwright._backends.native.libraries.upgrade import on_current_runtime

SAMPLES = Path(__file__).with_name("samples")
# Each file's gradient. The input is large enough for the version of a Function that keeps less.
LOAD = """
    import json, sys, torch, gradwright as gw
    for path in sys.argv[1:]:
        x = torch.linspace(-3, 3, 800).view(200, 4).requires_grad_()
        model = gw.load(path)
        model(x).square().sum().backward()
        print(json.dumps(x.grad.tolist()))
        gw.save(model, path)
"""


def assert_load_like(model, *paths, **variables):
    x = torch.linspace(-3, 3, 800).view(200, 4).requires_grad_()
    printed = run_python(LOAD, *paths, env={**os.environ, **variables}).splitlines()
    expected = torch.autograd.grad(model(x).square().sum(), x)
    assert_equal([torch.tensor(json.loads(line)) for line in printed], expected * len(paths))


def unpacked(sample, folder):
    """Each is `Net(Bounded)` after `torch.manual_seed(0)`. The native files have their sources, and no binaries."""
    shutil.unpack_archive(SAMPLES / sample, folder)
    torch.manual_seed(0)
    return Net(Bounded), *(folder / name for name in ("model.pt", "model.pt2", "portable.pt2"))


@pytest.mark.parametrize("sample", ["first-release.zip", "torch-2.10.zip"])
def test_a_file_whose_own_runtime_no_longer_compiles(sample, tmp_path, cache, compiler):
    model, *paths = unpacked(sample, tmp_path / "sample")
    refusing = compiler('case "$*" in *runtime.cpp*) echo "error: no such member" >&2; exit 1;; esac; exec $REAL "$@"')
    assert_load_like(model, *paths, CXX=refusing)
    # Saved again, it has today's runtime, and libraries for this host.
    assert_load_like(model, *paths, CXX="none", GRADWRIGHT_CACHE_DIR=str(tmp_path / "empty"))
    assert [path.name for path in Path(f"{paths[0]}.ops").glob("*/") if path.is_dir()] == [Runtime.current().name]


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["first-release.zip", "torch-2.10.zip"])
def test_a_file_from_another_torch_with_the_real_compiler(sample, tmp_path):
    assert_load_like(*unpacked(sample, tmp_path))


def test_a_source_from_a_later_release_is_not_built_on_our_runtime():
    later = Runtime((("gradwright.h", "namespace gw::inline abi99 {}"),))
    assert on_current_runtime(Library("Later_0", "", later)) is None


@pytest.fixture
def foreign(tmp_path, cache):
    """A model, and its file from a host with a system library that this one lacks, as a newer glibc would be."""
    (tmp_path / "newer.cpp").write_text("int newer;")
    subprocess.run(["c++", "-shared", "-fPIC", "newer.cpp", "-o", "libnewer.so"], cwd=tmp_path, check=True)
    code = """
        import sys, torch, gradwright as gw
        sys.path.insert(0, sys.argv[1])
        from support import Clip, Net, rand
        torch.manual_seed(0)
        gw.save(gw.script(Net(Clip), rand(2, 4), backend="native"), "model.pt")
    """
    needing = f"c++ -Wl,--no-as-needed {tmp_path}/libnewer.so"
    env = {**os.environ, "CXX": needing if os.uname().sysname == "Linux" else f"c++ {tmp_path}/libnewer.so"}
    run_python(code, SAMPLES.parents[1], cwd=tmp_path, env=env)
    (tmp_path / "libnewer.so").unlink()
    torch.manual_seed(0)
    return Net(Clip), tmp_path / "model.pt"


def test_libraries_that_this_host_cannot_open_are_rebuilt(foreign):
    """The cache has that library too, as one in a shared home folder would."""
    model, path = foreign
    with pytest.raises(AssertionError, match=r"(?s)libnewer\.so.*can't be built again.*was not found"):
        assert_load_like(model, path, CXX="none")
    assert_load_like(model, path)

"""Many processes, with one cache or one path between them."""

import gc
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import Clip, Net, Spike, assert_equal, rand, run_python

import gradwright as gw

TESTS = Path(__file__).parent.parent
# Forking spares each child the import of torch.
RACE = """
import multiprocessing, sys, torch, support, gradwright as gw

def work(number):
    barrier.wait()
    {work}

context = multiprocessing.get_context("fork")
barrier = context.Barrier({count})
children = [context.Process(target=work, args=(number,)) for number in range({count})]
[child.start() for child in children]
[child.join() for child in children]
print([child.exitcode for child in children])
"""


def test_eight_processes_on_an_empty_cache_share_one_build_of_each_library(cache, compiler, tmp_path):
    (runtime,) = cache.glob("*/*.so")
    log = tmp_path / "builds"
    # The runtime takes half a minute, so this compiler has it ready.
    script = f"""echo build >> "{log}"; sleep 1
    case "$*" in *runtime.cpp*) cp "{runtime}" .;; *) exec "$REAL" "$@";; esac"""
    env = {**os.environ, "CXX": compiler(script), "GRADWRIGHT_CACHE_DIR": str(tmp_path / "empty" / "cache")}
    work = "assert gw.compile(support.Spike, backend='native')(torch.tensor([-1.0, 2.0])).tolist() == [0, 1]"
    assert run_python(RACE.format(work=work, count=8), cwd=TESTS, env=env) == f"{[0] * 8}\n"
    assert log.read_text() == "build\n" * 2


def test_processes_that_write_one_path_leave_a_matching_pair(tmp_path):
    path = tmp_path / "model.pt"
    work = """torch.manual_seed(0)
    scripted = gw.script(support.Net([support.Spike, support.Clip][number]), torch.ones(2, 4), backend="native")
    barrier.wait()
    [gw.save(scripted, sys.argv[1]) for _ in range(10)]"""
    assert run_python(RACE.format(work=work, count=2), path, cwd=TESTS) == "[0, 0]\n"
    assert sorted(os.listdir(tmp_path)) == ["model.pt", "model.pt.ops"]
    (source,) = Path(f"{path}.ops").glob("*.cpp")
    torch.manual_seed(0)
    x = rand(3, 4)
    torch.manual_seed(0)
    models = Net(Spike if source.name.startswith("Spike") else Clip), gw.load(path)
    assert_equal(*[torch.autograd.grad(model(x).sum(), x) for model in models])


def test_a_node_with_no_compiler_uses_a_read_only_cache(cache, tmp_path):
    code = """
    import torch, support, gradwright as gw
    model = gw.compile(support.Net(support.Clip), backend="native")
    model(torch.ones(2, 4)).sum().backward()
    print(model.first.weight.grad.shape)
    """
    run_python(code, cwd=TESTS)
    deployed = cache.rename(tmp_path / "deployed")

    def state():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in deployed.rglob("*") if path.is_file()}

    before = state()
    for path in (deployed, *deployed.rglob("*")):
        path.chmod(0o555)
    # Permissions don't bind root, so every way of writing fails too.
    read_only = f"""
    import errno, os, sys
    def deny(event, args):
        writes = event in ("os.mkdir", "os.utime", "os.rename", "os.remove") or event == "open" and args[2] & 3
        if writes and {str(deployed)!r} in str(args[0]):
            raise OSError(errno.EROFS, "Read-only file system")
    sys.addaudithook(deny)"""
    env = {**os.environ, "CXX": "none", "GRADWRIGHT_CACHE_DIR": str(deployed)}
    assert run_python(read_only + code, cwd=TESTS, env=env) == "torch.Size([8, 4])\n"
    assert state() == before


DDP = """
import copy, sys, torch, torch.distributed as dist
import gradwright as gw
from support import Clip, Net

def train(model):
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.SGD(parallel.parameters(), lr=0.1)
    data = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(5):
        optimiser.zero_grad()
        (parallel(torch.randn(6, 4, generator=data)) - 1).square().mean().backward()
        optimiser.step()
    return [parameter.detach() for parameter in model.parameters()]

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(Net(), torch.nn.Linear(3, 4), Net(Clip))
kinds = {"eager": copy.deepcopy(model), "compiled": gw.compile(model, backend="native")}
kinds |= {name: gw.load(f"{sys.argv[1]}/{name}") for name in ("model.pt", "model.pt2")}
torch.save({name: train(each) for name, each in kinds.items()}, f"{sys.argv[1]}/rank{dist.get_rank()}")
dist.destroy_process_group()
"""


def test_ddp_trains_compiled_and_shipped_models_to_eager_s_weights(cache, compiler, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Net(), torch.nn.Linear(3, 4), Net(Clip))
    gw.save(gw.script(model, torch.ones(2, 4)), tmp_path / "model.pt")
    gw.save(gw.export(model, torch.ones(2, 4)), tmp_path / "model.pt2")
    (tmp_path / "train.py").write_text(DDP)
    log = tmp_path / "builds"
    paths = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "CXX": compiler(f'echo "$*" >> "{log}"; exec "$REAL" "$@"'), "PYTHONPATH": paths}
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = subprocess.run(
        [sys.executable, *launch, tmp_path / "train.py", tmp_path], env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}") for rank in (0, 1))
    assert not any(map(torch.equal, first["eager"], model.parameters()))
    for name in ("compiled", "model.pt", "model.pt2"):
        assert_equal((first[name], second[name]), (first["eager"], first["eager"]))
    builds = log.read_text().splitlines()
    assert builds and len(builds) == len(set(builds))


def test_the_garbage_collector_is_left_as_it_was():
    before = gc.get_threshold()
    gc.set_threshold(900, 11, 12)
    try:
        gw.script(Net(), rand(2, 4))
        with pytest.raises(gw.Unsupported):
            gw.script(lambda x: torch.from_numpy(x.numpy()), torch.ones(3))
        assert gc.get_threshold() == (900, 11, 12)
    finally:
        gc.set_threshold(*before)

"""A write harms neither a model that shares files with the one that it replaces, nor another writer."""

import fcntl
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from support import Clip, Net, Spike, assert_matches, rand

import gradwright as gw
from gradwright._formats import writers
from gradwright._formats.manifest import read_manifest
from gradwright._formats.onnx import files
from gradwright._ship.inspect import describe_file


@pytest.fixture(scope="module")
def models():
    """The old one, a new native one and a new portable one, each with its script module."""
    choices = {"old": (Clip, "native"), "native": (Spike, "native"), "portable": (Spike, "portable")}
    made = {name: Net(fn) for name, (fn, _) in choices.items()}
    return {name: (model, gw.script(model, rand(2, 4), backend=choices[name][1])) for name, model in made.items()}


def assert_whole(path, model):
    """It has every file that it needs, though this process has its operators already."""
    assert "building it again" not in "".join(describe_file(path))
    assert_matches(gw.load(path), model, rand(3, 4))


def linked_inside(source, target):
    target.mkdir()
    for entry in source.iterdir():
        (target / entry.name).symlink_to(entry)


LINKS = {
    "both": (os.symlink, os.symlink),
    "the model": (os.symlink, shutil.copytree),
    "the folder": (shutil.copy, os.symlink),
    "hard links": (os.link, lambda source, target: shutil.copytree(source, target, copy_function=os.link)),
    "what is in the folder": (os.symlink, linked_inside),
}


@pytest.mark.parametrize("new", ["native", "portable"])
@pytest.mark.parametrize("links", LINKS)
def test_writing_over_a_linked_pair_leaves_the_older_model(models, links, new, tmp_path):
    first, latest = tmp_path / "v1.pt", tmp_path / "latest.pt"
    gw.save(models["old"][1], first)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for link, suffix in zip(LINKS[links], ("", ".ops"), strict=True):
        link(Path(f"{first}{suffix}"), Path(f"{latest}{suffix}"))
    gw.save(models[new][1], latest)
    assert {path: path.read_bytes() for path in before} == before
    assert_whole(latest, models[new][0])
    assert not list(tmp_path.glob("latest.pt.ops/*Clip*")) and not list(tmp_path.glob(".*"))


def test_a_linked_pair_loads_at_every_step_of_a_write(models, tmp_path, monkeypatch):
    gw.save(models["old"][1], tmp_path / "v1.pt")
    for suffix in ("", ".ops"):
        (tmp_path / f"latest.pt{suffix}").symlink_to(f"v1.pt{suffix}")
    replace, steps = os.replace, []
    monkeypatch.setattr(os, "replace", lambda *args: (replace(*args), steps.append(gw.load(tmp_path / "latest.pt"))))
    gw.save(models["native"][1], tmp_path / "latest.pt")
    assert_matches(steps[0], models["old"][0], rand(3, 4))
    assert_matches(steps[-1], models["native"][0], rand(3, 4))


@pytest.mark.parametrize("new", ["native", "portable"])
def test_a_folder_that_another_model_has_a_link_to_keeps_that_models_operators(models, new, tmp_path):
    path, kept = tmp_path / "model.pt", tmp_path / "kept.pt"
    gw.save(models["old"][1], path)
    os.link(path, kept)
    os.symlink("model.pt.ops", f"{kept}.ops")
    gw.save(models[new][1], path)
    assert_whole(kept, models["old"][0])
    assert_whole(path, models[new][0])
    # A link to the model itself follows it, and needs nothing old.
    kept.unlink()
    kept.symlink_to("model.pt")
    gw.save(models["native"][1], path)
    assert len(read_manifest(kept)["operators"]) == 1


def test_a_copy_of_an_onnx_model_keeps_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "INLINE_BYTES", 2000)
    old, new, x = torch.nn.Linear(40, 30), torch.nn.Linear(40, 30), torch.randn(2, 40)
    gw.ship(old, x, tmp_path / "model.onnx")
    os.link(tmp_path / "model.onnx", tmp_path / "v1.onnx")
    gw.ship(new, x, tmp_path / "model.onnx")
    torch.testing.assert_close([gw.load(tmp_path / name)(x) for name in ("v1.onnx", "model.onnx")], [old(x), new(x)])


def ended_process():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


def test_only_scratch_folders_that_are_surely_abandoned_are_removed(models, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    here, there, ended = writers._host(), "0" * 12, ended_process()
    kept = [f"{here}-{os.getpid()}-abcdefgh", f"{there}-{ended}-abcdefgh", "abcdefgh", "old notes of mine"]
    removed = [f"{here}-{ended}-abcdefgh", f"{there}-{ended}-old_____", "old_____"]
    for name in kept + removed:
        folder = tmp_path / f".gradwright-{name}"
        (folder / "new").mkdir(parents=True)
        if "old" in name:
            os.utime(folder, (time.time() - writers.ABANDONED_SECONDS - 3600,) * 2)
    gw.save(models["portable"][1], tmp_path / "model.pt")
    assert {path.name for path in tmp_path.iterdir()} == {"model.pt", *(f".gradwright-{name}" for name in kept)}


def test_writers_without_a_common_flock_leave_a_matching_pair(models, tmp_path, monkeypatch):
    """The second writer arrives when the first has added its operators, and is about to swap the model."""
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, operation: None)
    path, replace, waiting = tmp_path / "model.pt", os.replace, threading.Event()
    second = threading.Thread(target=gw.save, args=(models["native"][1], path))

    def interrupted(source, target):
        if target == path and second.ident is None:
            second.start()
            while second.is_alive() and not waiting.wait(0.01):
                pass
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    monkeypatch.setattr(writers.time, "sleep", lambda seconds: waiting.set())
    gw.save(models["old"][1], path)
    second.join()
    assert_whole(path, models["native"][0])


def test_the_lock_of_a_killed_writer_on_another_host_is_broken_in_time(models, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "LOCK_SECONDS", 0.05)
    (tmp_path / ".gradwright-lock").write_text(f".gradwright-{'0' * 12}-1-abcdefgh")
    gw.save(models["portable"][1], tmp_path / "model.pt")
    assert os.listdir(tmp_path) == ["model.pt"]

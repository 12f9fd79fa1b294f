"""The doctor in a project: checking Functions, ignoring, workers, sharding, several models, and the picture."""

import re

import pytest
import torch
from torch import nn

import gradwright as gw

WORKER = """
import sys, torch
import torch.multiprocessing as mp


def work(rank):
    x = torch.ones(3, requires_grad=True)
    (x * (rank != BAD)).sum().sqrt().backward()
    print(f"{rank} {x.grad is not None}\\n", end="")
"""
SQRT = ("GW321", "train.py", "(x * (rank != BAD)).sum().sqrt().backward()")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slip):
        print("forward")
        ctx.save_for_backward(x)
        ctx.slip = slip
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.slip * grad * ctx.saved_tensors[0] ** 2, None


def train(loss_of, steps=5, model=None, rate=0.01):
    model = model or nn.Linear(4, 2)
    opt = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(steps):
        opt.zero_grad()
        loss_of(model(torch.randn(8, 4))).backward()
        opt.step()
    return model


@pytest.mark.parametrize(("slip", "codes"), [(1.0, []), (0.5, ["GW216"])])
def test_the_functions_of_a_run_are_checked_at_its_end(slip, codes, capsys):
    def run():
        torch.manual_seed(0)
        return train(lambda out: Cube.apply(out, slip).mean()).weight, torch.rand(1)

    alone = run()
    with gw.watch(check=True) as report:
        watched = run()
    assert [finding.code for finding in report.findings] == codes
    assert str(report).endswith("(5 steps, and checked Cube)")
    assert capsys.readouterr().out == "forward\n" * 10
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)


def test_an_ignored_finding_is_a_note_and_its_consequences_stay_folded(capsys):
    with gw.watch(ignore=("GW321",)) as by_code:
        train(lambda out: (out * 0).sum().sqrt())
    with gw.watch() as by_comment:
        train(lambda out: (out * 0).sum().sqrt())  # gradwright: ignore[GW321]
    for report in (by_code, by_comment):
        assert [(finding.code, finding.severity) for finding in report.findings] == [("GW321", "note")]
    assert capsys.readouterr().err == ""
    with pytest.raises(gw.GradwrightError, match="no code GW9"):
        gw.watch(ignore="GW9")


def test_the_command_checks_and_ignores(folder):
    folder.write(
        """
        class Negate(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: -x)
            backward = staticmethod(lambda ctx, grad: grad)

        step(Negate.apply(torch.randn(8, 4, requires_grad=True)))
        (model.get_parameter("0.bias") * 0).sum().sqrt().backward()
        """,
        loop=True,
    )
    done = folder.doctor("--check", "--stop", "--ignore", "GW321", "train.py")
    assert [(f["code"], f["severity"]) for f in folder.report()["findings"]] == [("GW216", "error"), ("GW321", "note")]
    assert done.returncode == 1 and "--stop has ended" not in done.stderr


def test_each_model_of_a_run_is_diagnosed_by_itself():
    with gw.watch() as report:
        kept = [train(lambda out: out.square().mean(), 40, rate=1e3), train(lambda out: out.square().mean(), 12)]
        stack = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        stack[1].register_forward_pre_hook(lambda layer, args: args[0].detach())
        kept.append(train(lambda out: out.square().mean(), 12, stack))
    assert [finding.code for finding in report.findings] == ["GW324", "GW341"], report
    assert "args[0].detach()" in report.findings[1].cause.text


def test_the_picture_shows_which_term_reaches_which_layer():
    with gw.watch() as report:
        encoder, decoder, probe = nn.Linear(4, 2), nn.Linear(2, 4), nn.Linear(2, 1)
        opt = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.01)
        for index in range(1, 5):
            code = encoder(torch.randn(8, 4))
            rebuilt = decoder(code.detach()).square().mean()
            probed = probe(code).abs().mean()
            (rebuilt + 0.1 * probed).backward()
            if index % 2 == 0:
                opt.step()
                opt.zero_grad()
    page = report.to_html()
    assert re.findall(r"<th><span>(\w+)</span>", page) == ["decoder", "encoder", "probe"]
    rows = [re.findall(r'<b class="(\w*)"', row) for row in re.findall(r"<tr><td><small>.*", page)]
    assert rows == [["good", "bad", ""], ["", "good", "idle"]]
    assert re.search(r"An update of <code>opt</code> applies the backward\(\) at test_daily.py:\d+ \(2 times\)", page)


def test_a_deep_run_is_not_told_to_run_deep():
    def spoiled(out):
        out.register_hook(lambda grad: grad * torch.nan)
        return out.sum()

    for deep in (False, True):
        with gw.watch(deep=deep) as report:
            train(spoiled, 1)
        assert ("--deep-from" in report.findings[0].help) is not deep


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_findings_of_workers_reach_the_report_and_the_status(folder, start):
    main = f"if __name__ == '__main__':\n    mp.start_processes(work, nprocs=2, start_method='{start}')\n"
    folder.write(f"BAD = 1\n{WORKER}\n{main}")
    done = folder.doctor("train.py")
    assert (folder.causes(), done.returncode, folder.report()["steps"]) == ([SQRT], 1, 1)
    assert sorted(done.stdout.splitlines()) == ["0 True", "1 True"] and done.stderr.count("error[GW321]") == 1


def test_a_script_that_runs_itself_again_as_lightning_does(folder):
    main = """
if sys.argv[1:] == ["--rank", "1"]:
    work(1)
else:
    command = [sys.executable, __file__, "--rank", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.args == command, done.returncode, repr(done.stdout), repr(done.stderr))
"""
    folder.write(f"import subprocess\nBAD = 1\n{WORKER}\n{main}")
    done = folder.doctor("train.py")
    assert (folder.causes(), done.returncode, done.stdout) == ([SQRT], 1, "True 0 '1 True\\n' ''\n")
    assert "sqrt(0)" in done.stderr


@pytest.mark.slow
def test_lightning_with_two_ranks(folder):
    folder.write(
        """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.losses = torch.nn.Linear(4, 1), []

            def training_step(self, x):
                loss = self.net(x).square().mean()
                if self.global_rank == 1:
                    self.losses.append(loss)
                return loss

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", **quiet)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(240, 4), 4))
        """
    )
    done = folder.doctor("train.py", env={"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"})
    assert (folder.causes(), done.returncode) == ([("GW331", "train.py", "self.losses.append(loss)")], 1), done.stderr
    assert folder.report()["findings"][0]["rank"] == 1


def test_sharded_models(folder):
    folder.write(
        """
        import json, torch, gradwright as gw
        import torch.distributed as dist
        from torch import nn
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh("cpu", (1,))

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

            def forward(self, x, bug):
                hidden = self.body(x).tanh()
                hidden = hidden.detach() if bug == "cut" else hidden
                return (self.head(hidden) * (bug != "nan")).square().mean().sqrt()

        def sharded(net):
            fully_shard(net.body, mesh=mesh)
            return fully_shard(net, mesh=mesh)

        def parallel(net):
            return parallelize_module(net, mesh, {"body": ColwiseParallel()})

        for wrap in (sharded, parallel):
            for bug in ("", "cut", "nan", "uncleared"):
                with gw.watch() as report:
                    net = wrap(Net())
                    opt = torch.optim.Adam(net.parameters(), foreach=False)
                    for _ in range(5):
                        bug == "uncleared" or opt.zero_grad()
                        net(torch.randn(8, 4), bug).backward()
                        opt.step()
                print([(f.code, f.cause.text[:15], "net.body" in f.message) for f in report.findings])
        dist.destroy_process_group()
        """
    )
    done = folder.python("train.py", env={"GLOO_SOCKET_IFNAME": "lo"})
    lines = [line for line in done.stdout.splitlines() if not line.startswith("[Gloo]")]
    found = [re.sub(r", (True|False)\)", ")", line) for line in lines]
    expected = [
        "[]",
        "[('GW341', 'hidden = hidden')]",
        "[('GW321', 'return (self.he')]",
        "[('GW371', 'net(torch.randn')]",
    ]
    assert found == 2 * expected, done.stderr
    assert "True" in lines[1]


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_nan_inside_compiled_code_gets_its_line_and_the_command():
    @torch.compile(backend="aot_eager")
    def spread(points):
        gaps = (points[:, None] - points[None]).square().sum(2) / 2
        return gaps.sqrt().mean()

    with gw.watch(deep=True) as report:
        train(spread, 1)
    (finding,) = report.findings
    assert finding.cause.text == "return gaps.sqrt().mean()"
    assert "TORCH_COMPILE_DISABLE=1" in finding.help and "--deep" not in finding.help


def test_a_finding_that_was_told_to_a_captured_stream_is_shown_at_the_end(folder):
    folder.write(
        """
        import contextlib, io, torch
        with contextlib.redirect_stderr(io.StringIO()):
            torch.zeros(1, requires_grad=True).sqrt().backward()
        """
    )
    assert "sqrt(0)" in folder.doctor("train.py").stderr


def test_a_wrapper_of_a_torch_function_runs_once(monkeypatch):
    backward, softsign = torch.Tensor.backward, nn.functional.softsign
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss, **options: backward(loss / 4, **options))
    monkeypatch.setattr(nn.functional, "softsign", lambda x: softsign(x * 3))
    x = torch.zeros(1, requires_grad=True)
    with gw.watch():
        nn.functional.softsign(x).sum().backward()
    assert x.grad == 0.75


def test_an_ignored_nan_elsewhere_hides_no_missing_zero_grad():
    model = nn.Linear(3, 1)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    with gw.watch(ignore=["GW321"]) as report:
        torch.zeros(1, requires_grad=True).sqrt().backward()
        for _ in range(8):
            model(torch.randn(4, 3)).square().mean().backward()
            optimiser.step()
    assert [finding.code for finding in report.findings if finding.severity != "note"] == ["GW371"]

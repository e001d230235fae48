"""`etreplay record` on real scripts."""

import os
import subprocess
import sys

import pytest

from etreplay.core.errors import InputError
from tests.record.files import Recorded, files_of, listing
from tests.record.scripts import TORCHRUN, run, script

pytestmark = pytest.mark.usefixtures("workplace")
TRACED_STEP = 6


def test_output_arguments_and_exit_status_are_unchanged(capfd, monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("GREETING = 'hello'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    script("""
        import sitecustomize
        print(sitecustomize.GREETING, sys.argv[1:], sys.path)
        os.chdir("site")
        for _ in range(20):
            print(train(torch.randn(2, 4)))
        print("bye", file=sys.stderr)
        sys.exit(7)
    """)
    command = sys.executable, "-m", "train", "--iters", "--", "-o"
    alone = subprocess.run(command, capture_output=True, text=True)

    assert run(*command, options=()) == alone.returncode == 7
    out, err = capfd.readouterr()
    assert out == alone.stdout
    assert err.replace("etreplay: recorded. Replay it with: etreplay out\n", "") == alone.stderr
    assert err != alone.stderr
    result = Recorded(tmp_path / "out")
    assert result.labels("ProfilerStep#") == ["ProfilerStep#14"]
    assert result.labels("Optimizer.") == ["Optimizer.zero_grad#Adam.zero_grad", "Optimizer.step#Adam.step"]
    assert {"1": (1 - 0.999**15) ** 0.5} in result.saved("aten::div", "numbers")  # Adam's 15th correction.


def test_a_step_holds_every_optimizer_and_micro_batch_but_no_loader_worker(tmp_path):
    command = script("""
        class Clipped(torch.optim.SGD):
            def step(self):
                super().step()

        critic = torch.nn.Linear(4, 1)
        torch.optim.SGD(critic.parameters())
        second = Clipped(critic.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(second, 1)
        loader = torch.utils.data.DataLoader(
            range(3), num_workers=1, multiprocessing_context="fork",
            collate_fn=lambda rows: [torch.ones(2, 4).tanh() for _ in range(200)][0],
        )
        for epoch in range(8):
            for batch in loader:
                critic(model(batch)).sigmoid().sum().backward()
            optimizer.step()
            second.step()
            schedule.step()
    """)
    assert run(*command) == 0
    result = Recorded(tmp_path / "out")
    assert (len(result.named("aten::sigmoid")), len(result.named("aten::tanh"))) == (3, 0)
    assert result.labels("Optimizer.step") == [
        f"Optimizer.step#{name}.step" for name in ("Adam", "Clipped", "Clipped")
    ]


def test_a_short_script_gets_a_trace_and_the_timings_that_there_was_room_for(tmp_path, capfd):
    assert run(*script(f"for _ in range({TRACED_STEP}): train()")) == 0
    assert f"made {TRACED_STEP} steps, so 2 could be timed and 1 profiled" in capfd.readouterr().err
    result = Recorded(tmp_path / "out")
    assert (result.sidecar["short"], len(result.sidecar["step_ms"])) == (True, 2)
    assert result.labels("Optimizer.step") == ["Optimizer.step#Adam.step"]


def test_a_single_step_of_training_is_explained(tmp_path):
    with pytest.raises(InputError, match="ended after 1 step, of which none could be traced"):
        run(*script("train()"))
    assert listing(tmp_path / "out") == []


def test_a_script_that_raises_leaves_finished_files(tmp_path, capfd):
    command = script(f"""
        for index in range(20):
            train(torch.ones(2, 4).cos() * (1 / ({TRACED_STEP} - index)))
    """)
    assert run(*command) == 1
    assert "no whole step was recorded" in capfd.readouterr().err.split("ZeroDivisionError")[1]
    assert Recorded(tmp_path / "out").sidecar["complete"] is False


def test_a_killed_script_leaves_nothing_half_written(tmp_path):
    assert run(*script(f"for _ in range({TRACED_STEP}): train()\nos.kill(os.getpid(), 9)")) == 137
    assert listing(tmp_path / "out") == []


def test_the_script_outlives_a_failure_of_the_recorder(capfd):
    command = script("""
        os.rmdir("out")
        open("out", "w").close()
        for _ in range(9):
            train()
        print("finished")
    """)
    with pytest.raises(InputError, match=r"ran on unrecorded.*it is a file"):
        run(*command)
    assert capfd.readouterr().out == "finished\n"


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ((), (), "no command"),
        (("./missing.py",), (), "Try: python ./missing.py"),
        ((sys.executable, "-c", "pass"), (), "never stepped"),
        (("true",), ("--warmup", "0"), "must be 1 or more"),
        (("true",), ("--calls-per-step", "0"), "must be 1 or more"),
    ],
)
def test_bad_usage(command, options, message):
    with pytest.raises(InputError, match=message):
        run(*command, options=options)


def test_torchrun_gives_each_rank_its_groups_and_reduce_ops(tmp_path):
    script("""
        import torch.distributed as dist
        from benchmarks.zoo.distributed import WORKLOADS

        dist.init_process_group("gloo")
        pair, last = dist.new_group([0, 1]), dist.new_group([1])
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=pair)
        collectives = WORKLOADS["all_collectives"].build()
        sums = collectives()
        for _ in range(8):
            assert collectives() == sums
            train()
        dist.barrier()
        dist.destroy_process_group()
    """)
    assert run(sys.executable, *TORCHRUN, "train.py") == 0
    assert listing(tmp_path / "out") == files_of(0, 1)
    for rank, groups in enumerate([[[0, 1], [0, 1]], [[0, 1], [0, 1], [1]]]):
        result = Recorded(tmp_path / "out", rank)
        assert (result.sidecar["rank"], result.sidecar["world_size"]) == (rank, 2)
        assert [group["ranks"] for group in result.sidecar["groups"]] == groups
        # The last is DDP's own, which C++ issues.
        assert result.saved("c10d::allreduce_", "pg_name") == ["0"] * 7 + ["1"]
        reductions = ["sum", "max", "min", "product", "sum", "sum", "max", "sum"]
        assert result.saved("c10d::allreduce_", "reduce_op") == reductions
        assert all(all(result.saved(name, "pg_name")) for name in result.labels("c10d::"))
        assert not result.labels("etreplay")


def test_the_command_line_does_not_import_torch():
    check = "import sys, etreplay.cli.record; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], env=os.environ).returncode == 0

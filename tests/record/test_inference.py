"""`etreplay record` on scripts that have no optimizer, or whose step is named."""

import sys
from pathlib import Path

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core.errors import InputError
from etreplay.recorder.steps import script as recording
from tests.record.files import Recorded, files_of, listing
from tests.record.scripts import SHORT, TORCHRUN, run, script
from tests.replaying import assert_whole, codes, names

pytestmark = pytest.mark.usefixtures("workplace")

MODEL = """
import sys, torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).eval()
x = torch.ones(2, 8)
"""
GENERATE = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel
config = GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=100, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config).eval()
for _ in range(8):
    model.generate(torch.randint(1, 100, (1, 11)), min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
"""


def replayed(**options):
    result = etreplay.replay("out", **{"iters": 1, "warmup": 0, "verify": True} | options)
    assert_whole(result)
    return result


def test_a_call_of_the_outermost_module_is_a_step(capfd):
    command = script("with torch.inference_mode():\n  for _ in range(9): model(x).softmax(1)", MODEL)
    assert run(*command) == 0
    assert "a step is a call of Sequential" in capfd.readouterr().err
    result = replayed()
    assert names(result) == ["linear", "gelu", "linear"]
    assert [op.module for op in result.ops] == ["0", "1", "2"]
    assert all(op.original_us for op in result.ops)
    assert len(Recorded(Path("out")).sidecar["step_ms"]) == 2 and "short_recording" not in codes(result)


def test_a_step_is_a_round_of_all_the_models_that_take_turns(capfd):
    loop = """
        head, warm_up = nn.Bilinear(4, 4, 1), nn.LazyConv1d(2, 1)
        with torch.no_grad():
            warm_up(x)
            for _ in range(10):
                y = model(x)
                head(y, y)
    """
    assert run(*script(loop, MODEL)) == 0
    assert "also calls LazyConv1d outside those steps" in capfd.readouterr().err
    assert names(replayed()) == ["linear", "gelu", "linear", "bilinear"]


def test_a_step_with_an_update_by_hand_includes_its_backward_pass():
    loop = """
        for _ in range(10):
            model(x).sum().backward()
            with torch.no_grad():
                for each in model.parameters():
                    each.sub_(each.grad)
    """
    assert run(*script(loop, MODEL)) == 0
    assert {"gelu", "gelu_backward", "sub_"} <= set(names(replayed()))


def test_evaluation_before_training_is_not_taken_for_the_steps():
    loop = """
        with torch.no_grad():
            for _ in range(12): model(x)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(9):
            model(x).sum().backward()
            optimizer.step()
    """
    assert run(*script(loop, MODEL)) == 0
    assert {op.phase for op in replayed().ops} == {"forward", "backward", "optimizer"}


@pytest.mark.parametrize("steps, timed, profiled", [(1, 0, False), (3, 1, False), (5, 2, True)])
def test_too_few_steps_give_a_trace_and_the_times_that_there_was_room_for(steps, timed, profiled, capfd):
    assert run(*script(f"with torch.no_grad():\n  for _ in range({steps}): model(x)", MODEL)) == 0
    assert f"{timed} could be timed" in capfd.readouterr().err
    assert len(Recorded(Path("out")).sidecar["step_ms"]) == timed
    result = replayed()
    assert names(result) == ["linear", "gelu", "linear"] and "short_recording" in codes(result)
    assert all(op.original_us for op in result.ops) == profiled


@pytest.mark.parametrize("convert", ["script(model)", "trace(model, x)"])
def test_a_torchscript_model_is_converted_undisturbed_and_recorded(convert, capfd):
    loop = f"model = torch.jit.{convert}\nwith torch.no_grad():\n  for _ in range(12): model(x)"
    assert run(*script(loop, MODEL), options=("--warmup", "5", *SHORT[2:])) == 0
    assert "a step is a call of Sequential" in capfd.readouterr().err
    assert "gelu" in names(replayed())


SERVING = """
import threading
serve = torch.no_grad()(lambda calls: [model(x) for _ in range(calls)])
serve(1)
for calls in {}:
    thread = threading.Thread(target=serve, args=[calls])
    thread.start()
    thread.join()
"""


def test_a_serving_thread_takes_over_from_the_one_that_warmed_up():
    assert run(*script(SERVING.format([20]), MODEL)) == 0
    result = replayed()
    assert "short_recording" not in codes(result) and all(op.original_us for op in result.ops)


def test_calls_on_threads_that_are_not_followed_are_counted(capfd):
    assert run(*script(SERVING.format([1] * 20), MODEL)) == 0
    assert "20 more calls on other threads" in capfd.readouterr().err


def test_generate_without_options_gives_a_call_of_the_model():
    assert run(*script("", GENERATE)) == 0
    assert {"transformer.h.1.mlp.c_fc", "lm_head"} <= {op.module for op in replayed().ops}


def test_generate_as_the_step_tells_the_prefill_from_each_decode(capsys):
    assert (
        run(*script("", GENERATE), options=(*SHORT, "--step-on", "transformers.GenerationMixin.generate"))
        == 0
    )
    calls = [f"GPT2LMHeadModel.forward#{number}" for number in (1, 2, 3, 4)]
    lookups = [op for op in replayed().ops if op.name == "aten::embedding" and op.module == "transformer.wte"]
    assert [op.scope[-1] for op in lookups] == calls
    assert ["int64[1, 11]" in op.shapes for op in lookups] == [True, False, False, False]
    assert all(op.original_us for op in lookups)
    assert {op.scope[-1] for op in replayed(subgraph=calls[2]).ops} == {calls[2]}
    assert main(["out", "--iters", "1", "--verbose"]) == 0
    report, _, table = capsys.readouterr().out.partition("Calls of the model")
    assert "First token" in report and "Next 3, each" in report
    found = (result := replayed()).generation
    assert found.first_ms + 3 * found.next_ms == pytest.approx(result.whole_step.median_ms)
    assert found.original_first_ms + 3 * found.original_next_ms == pytest.approx(result.original.step_ms)
    assert [line.split()[0] for line in table.splitlines()[2:6]] == calls


@pytest.mark.parametrize("name", ["predict", "Engine.run", "serving.Engine.run", "__main__.predict"])
def test_any_function_or_method_can_be_the_step(name):
    Path("serving.py").write_text(
        "class Engine:\n  @staticmethod\n  def run(model, x): return model(x).argmax(1)"
    )
    loop = """
        from serving import Engine
        def predict():
            return Engine().run(model, x)
        for _ in range(9):
            predict().cos()
    """
    assert run(*script(loop, MODEL), options=(*SHORT, "--step-on", name)) == 0
    assert names(replayed())[-1] == "argmax"


def test_a_coroutine_is_a_step_until_it_returns():
    loop = """
        import asyncio, inspect
        async def predict():
            await asyncio.sleep(0)
            return model(x)
        assert inspect.iscoroutinefunction(predict)
        for _ in range(9):
            asyncio.run(predict())
    """
    assert run(*script(loop, MODEL), options=(*SHORT, "--step-on", "predict")) == 0
    assert "gelu" in names(replayed())


@pytest.mark.parametrize(
    "name, message",
    [
        ("predict", "never called predict"),
        ("perdict", "never defined or imported a function perdict"),
        ("stream", "a class, an object or a generator"),
    ],
)
def test_a_name_that_makes_no_steps_is_explained(name, message):
    body = "def predict(): ...\ndef stream(): yield model(x)\nlist(stream())"
    with pytest.raises(InputError, match=message):
        run(*script(body, MODEL), options=("--step-on", name))


def test_stop_ends_an_endless_script_and_lets_it_clean_up(capfd):
    loop = "try:\n  while True: train()\nfinally:\n  print('cleaned up')"
    assert run(*script(loop), options=(*SHORT, "--stop")) == 0
    assert capfd.readouterr().out == "cleaned up\n"
    replayed()


def test_stop_ends_all_ranks_after_the_same_step(capfd):
    script("""
        torch.distributed.init_process_group("gloo")
        model, steps = torch.nn.parallel.DistributedDataParallel(model), 0
        try:
            while True:
                train()
                steps += 1
        finally:
            os.write(1, f"{steps}\\n".encode())
    """)
    assert run(sys.executable, *TORCHRUN, "train.py", options=(*SHORT, "--stop")) == 0
    first, second = capfd.readouterr().out.split()
    assert first == second and listing(Path("out")) == files_of(0, 1)


def test_an_optimizers_closure_is_part_of_its_step():
    loop = """
        def loss():
            optimizer.zero_grad()
            value = model(torch.ones(2, 4)).sum()
            value.backward()
            return value
        for _ in range(9):
            optimizer.step(loss)
    """
    assert run(*script(loop)) == 0
    assert [name for name in names(replayed()) if name in ("linear", "sum")] == ["linear", "sum", "sum"]


@pytest.mark.parametrize("flags", [(), ("--uncompiled",)])
def test_on_a_cpu_the_compiled_step_is_timed_and_every_op_is_traced(flags, capfd):
    loop = """
        compiled = torch.compile(lambda: model(x).sin().cos())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(10):
            compiled().sum().backward()
            optimizer.step()
    """
    assert run(*script(loop, MODEL), options=(*SHORT, *flags)) == 0
    assert ("as with --uncompiled" in capfd.readouterr().err) == (not flags)
    result = replayed()
    assert {"gelu", "sin", "cos", "gelu_backward"} <= set(names(result))
    assert result.settings["mode"] == result.original.mode == "pt2"
    assert result.original.step_ms
    assert replayed(mode="eager").settings["mode"] == "eager"


@pytest.mark.parametrize("compiled", ["outer", "outer.__call__"])  # The second is what `generate` compiles.
def test_a_compiled_model_without_an_optimizer_is_recorded_whole_on_a_cpu(compiled):
    loop = f"""
        class Outer(torch.nn.Module):
            def forward(self, x):
                return model(x).sin()
        outer = Outer()
        compiled = torch.compile({compiled})
        with torch.no_grad():
            for _ in range(12):
                compiled(x)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    """
    assert run(*script(loop, MODEL)) == 0
    result = replayed()
    assert {"gelu", "sin"} <= set(names(result)) and result.settings["mode"] == "pt2"


def test_a_rank_stops_no_sooner_than_one_whose_host_is_ahead(monkeypatch):
    store, rank = torch.distributed.HashStore(), [0]
    monkeypatch.setattr(recording, "is_distributed", lambda: True)
    monkeypatch.setattr(recording, "default_store", lambda: store)
    monkeypatch.setattr(recording.dist, "get_rank", lambda: rank[0])
    monkeypatch.setattr(recording.dist, "get_world_size", lambda: 2)
    ahead, behind = recording.Stopper(), recording.Stopper()
    for is_ready in (False, False, True):
        ahead.end_step(is_ready)
    rank[0] = 1
    assert [behind.end_step(True) or behind.all_are_ready(True) for _ in range(3)] == [False, False, True]


def test_the_time_to_the_first_token_holds_the_prefill():
    loop = """
        import time
        class Model(nn.Embedding):
            def forward(self, ids):
                ids = ids + 0
                time.sleep(0.09 if len(ids) > 1 else 0.02)
                return super().forward(ids)
        language = Model(9, 9)
        def generate(ids=torch.ones(5, dtype=torch.long)):
            for _ in range(3):
                ids = language(ids)[-1:].argmax(1)
        for _ in range(8):
            generate()
    """
    assert run(*script(loop, MODEL), options=(*SHORT, "--step-on", "generate")) == 0
    found = replayed().generation
    times = found.first_ms, found.next_ms, found.original_first_ms, found.original_next_ms
    assert found.tokens == 3 and times == pytest.approx((90, 20, 90, 20), rel=0.3)

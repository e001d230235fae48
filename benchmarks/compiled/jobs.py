"""Loops that are compiled, graphed or hand-written: `python -m benchmarks.compiled.jobs NAME`.

It prints its own step time, peak memory and last result as JSON, and uses none of etreplay's code.
"""

import argparse
import itertools
import json
import os
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.own_clock import period_ms, run_on

WIDTH, ROWS = 1024, 4096
UNTIMED_STEPS, TIMED_STEPS = 20, 10  # A recording is over before the timed ones.


def _training(model, loss, optimizer=torch.optim.SGD):
    optimizer = optimizer(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value.detach()

    return step


def _mlp(device="cuda", width=WIDTH, rows=ROWS, dropout=0.0):
    blocks = [
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout))
        for _ in range(3)
    ]
    return nn.Sequential(*blocks).to(device), torch.randn(rows, width, device=device)


class _Residual(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def _llama(device="cuda", width=256):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 2048}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4, use_cache=False)
    return LlamaForCausalLM(config).to(device)


def compiled_mlp(mode=None, **settings):
    model, x = _mlp(**settings)
    compiled = torch.compile(model, mode=mode)
    return _training(model, lambda: compiled(x).sum())


def graphed_callable():
    model, x = _mlp()
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    # Its own warm-up would keep its last results alive while it captures, which is no part of a step.
    model(x).sum().backward()
    model.zero_grad()
    graphed = torch.cuda.make_graphed_callables(model, (x,), num_warmup_iters=0)
    return _training(model, lambda: graphed(x).sum())


def captured_step():
    model, x = _mlp(dropout=0.1)
    step = _training(model, lambda: model(x).square().mean(), partial(torch.optim.AdamW, capturable=True))
    graph, side, batch = torch.cuda.CUDAGraph(), torch.cuda.Stream(), x.clone()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=side):
        loss = step()
    return lambda: (x.copy_(batch), graph.replay(), loss)[-1]


def by_hand():
    from benchmarks.compiled.kernels import Gated, rows_of

    (model, table), rows = _mlp(), torch.randint(ROWS, (2048,), device="cuda")
    return _training(model, lambda: Gated.apply(model(rows_of(table, rows))).sum())


def flex():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    model, x = nn.Linear(64, 3 * 64).cuda(), torch.randn(8, 4, 1024, 64, device="cuda")
    causal = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 1024, 1024)
    attend = torch.compile(flex_attention)
    return _training(model, lambda: attend(*model(x).chunk(3, -1), block_mask=causal).sum())


def tuned_products():
    torch._inductor.config.max_autotune_gemm_backends = "TRITON"
    torch._inductor.config.test_configs.max_mm_configs = 1  # Each takes seconds to compile.
    model, x = nn.Linear(WIDTH, WIDTH).cuda(), torch.randn(ROWS, WIDTH, device="cuda")
    compiled = torch.compile(nn.Sequential(model, nn.GELU()), mode="max-autotune-no-cudagraphs")
    return _training(model, lambda: compiled(x).sum())


def decoder(mode=None, device="cuda", width=256, shape=(8, 256)):
    model, ids = _llama(device, width), torch.randint(2048, shape, device=device)
    compiled = torch.compile(model, mode=mode)
    return _training(model, lambda: compiled(ids, labels=ids).loss, torch.optim.AdamW)


def generation():
    """With a static cache, transformers compiles the decoding step by itself, into a graph."""
    model, prompt = _llama().eval(), torch.randint(2048, (4, 16), device="cuda")
    settings = {
        "max_new_tokens": 24,
        "min_new_tokens": 24,
        "do_sample": False,
        "pad_token_id": 0,
        "use_cache": True,
    }
    # It would ask the GPU when to stop, and the null GPU never tells it to.
    goes_on = itertools.cycle([True] * 5 + [False])
    model._has_unfinished_sequences = lambda *args, **kwargs: next(goes_on)
    return lambda: model.generate(prompt, cache_implementation="static", **settings)


def compiled_ddp():
    layers, x = _mlp()
    model = _Residual(layers)
    is_null = "NULL_GPU" in os.environ  # Its ranks cannot compare their parameters.
    compiled = torch.compile(
        nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4, init_sync=not is_null)
    )
    return _training(model, lambda: compiled(x).sum())


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(3)]
    model, x = nn.Sequential(*blocks), torch.randn(16, 32, 32, 32)
    compiled = torch.compile(model)
    return _training(model, lambda: compiled(x).square().mean())


ON_GPU = {
    "reduce_overhead": partial(compiled_mlp, "reduce-overhead"),
    "graphed_callable": graphed_callable,
    "captured_step": captured_step,
    "by_hand": by_hand,
    "flex": flex,
    "tuned_products": tuned_products,
    "decoder": decoder,
    "graphed_decoder": partial(decoder, "reduce-overhead"),
    "generation": generation,
    "ddp": compiled_ddp,
}
ON_CPU = {
    "cpu_mlp": partial(compiled_mlp, device="cpu", width=512, rows=1024),
    "cpu_convolutions": convolutions,
    "cpu_decoder": partial(decoder, device="cpu", shape=(4, 128)),
}
JOBS = ON_GPU | ON_CPU
DISTRIBUTED = ("ddp",)


def _count_memory_from_captures() -> None:
    """A launch allocates nothing, so a graph's memory shows only while it is captured.

    The count starts at the first capture of the last step that has any. Inductor's very first is empty.
    """
    begin = torch.cuda.CUDAGraph.capture_begin

    def counting(*args, **kwargs):
        if number not in captures:
            captures.append(number)
            torch.cuda.reset_peak_memory_stats()
        begin(*args, **kwargs)

    torch.cuda.CUDAGraph.capture_begin = counting


def _workspace_bytes() -> int:
    """Inductor frees cuBLAS's workspaces while it captures. Eager products make theirs again, and keep it."""
    before = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    return before - torch.cuda.memory_allocated()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=JOBS)
    parser.add_argument("--profile", help="a file for the profile of one more step")
    parser.add_argument("--run-on", action="store_true", help="make many more steps at the end")
    args, captures, number = parser.parse_args(), [], -1
    on_gpu, rank = args.name in ON_GPU, int(os.environ.get("RANK", 0))
    if on_gpu:
        torch.cuda.set_device(rank)
        _count_memory_from_captures()
    if args.name in DISTRIBUTED:
        dist.init_process_group("nccl")
    torch.manual_seed(0)
    step = JOBS[args.name]()
    for number in range(UNTIMED_STEPS):  # noqa: B007
        step()
    result = float(step().sum())
    if on_gpu and not captures:
        torch.cuda.reset_peak_memory_stats()
    own = {"ms": period_ms(step, TIMED_STEPS, "cuda" if on_gpu else "cpu"), "result": result}
    own["peak_bytes"] = torch.cuda.max_memory_allocated() if on_gpu else None
    if args.name == "generation":
        own["peak_bytes"] += _workspace_bytes()
    if args.profile:
        with torch.profiler.profile() as profiler, torch.profiler.record_function("ProfilerStep#0"):
            step()
        profiler.export_chrome_trace(f"{args.profile}{'.other' * rank}")
    if args.run_on:
        run_on(step, "cuda" if on_gpu else "cpu")
    if rank == 0:
        print(json.dumps(own))
    if args.name in DISTRIBUTED:
        dist.destroy_process_group()

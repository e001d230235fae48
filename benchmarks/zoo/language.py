"""Transformer language models, built from configurations alone."""

import inspect

import torch

from benchmarks.zoo.workload import LEARNING_RATE, POSITIONS, Setup, Step, training_step

HEAD_WIDTH = 32


def gpt2(setup: Setup) -> Step:
    """Dropout, tied embeddings and single-tensor AdamW."""
    model, tokens = _gpt2(setup)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, foreach=False)
    return training_step(setup, lambda: model(tokens, labels=tokens).loss, optimizer)


def llama(setup: Setup) -> Step:
    """Rotary embeddings, grouped-query attention, gradient clipping and foreach AdamW."""
    model, tokens = _llama(setup)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, foreach=True)
    return training_step(setup, lambda: model(tokens, labels=tokens).loss, optimizer, clip=True)


def autocast_bf16(setup: Setup) -> Step:
    model, tokens = _llama(setup)
    if setup.device.type == "cpu":
        # Most CPUs emulate bfloat16, some twenty times slower.
        tokens = tokens[: setup.batch or 2, : setup.length or 16].contiguous()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    def loss() -> torch.Tensor:
        with torch.autocast(setup.device.type, dtype=torch.bfloat16):
            return model(tokens, labels=tokens).loss

    return training_step(setup, loss, optimizer)


def checkpointing(setup: Setup) -> Step:
    """Each block's forward pass runs again inside the backward pass."""
    model, tokens = _gpt2(setup)
    # transformers renamed this method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9, foreach=True)
    return training_step(setup, lambda: model(tokens, labels=tokens).loss, optimizer)


def roberta_qa(setup: Setup) -> Step:
    """Question answering on SQuAD-shaped batches: padded token ids, their masks and answer spans."""
    from transformers import RobertaConfig, RobertaForQuestionAnswering

    layers, width, vocabulary, batch, length = setup.pick(
        (1, 64, 100, 2, 16), (3, 256, 4096, 6, 128), (12, 768, 50265, 16, 384)
    )
    batch, length = setup.batch or batch, setup.length or length
    config = RobertaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // HEAD_WIDTH,
        vocab_size=vocabulary,
        max_position_embeddings=POSITIONS if setup.length else length + 2,
        type_vocab_size=1,
    )
    model = RobertaForQuestionAnswering(config).to(setup.device).train()
    lengths = torch.linspace(length // 2, length, batch).long().to(setup.device)
    mask = (torch.arange(length, device=setup.device) < lengths[:, None]).long()
    tokens = (setup.randint(vocabulary - 3, batch, length) + 3).masked_fill(mask == 0, config.pad_token_id)
    starts = setup.randint(length // 2 - 4, batch)
    ends = starts + setup.randint(4, batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    def loss() -> torch.Tensor:
        return model(tokens, attention_mask=mask, start_positions=starts, end_positions=ends).loss

    return training_step(setup, loss, optimizer, clip=True)


def kv_sampling(setup: Setup) -> Step:
    """Inference: a prompt, then tokens sampled one at a time against a growing cache."""
    model, prompt = _llama(setup, use_cache=True)
    forward = setup.compiled(model.eval())
    new_tokens = setup.pick(3, 8, 8)
    # transformers renamed this argument.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    @torch.no_grad()
    def step() -> torch.Tensor:
        tokens, cache, sampled = prompt, None, []
        for _ in range(new_tokens):
            output = forward(tokens, logits_to_keep=1, **{cache_name: cache})
            scores, candidates = (output.logits[:, -1] / 0.8).topk(20)
            tokens = candidates.gather(1, torch.multinomial(scores.softmax(-1), 1))
            cache = getattr(output, cache_name)
            sampled.append(tokens)
        return torch.cat(sampled, dim=1)

    return step


def _gpt2(setup: Setup) -> tuple[torch.nn.Module, torch.Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    layers, width, vocabulary, batch, length = setup.pick(
        (1, 64, 100, 2, 16), (3, 256, 2048, 5, 128), (12, 768, 50257, 8, 512), sample=(2, 192, 1024, 4, 96)
    )
    config = GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=width // HEAD_WIDTH,
        vocab_size=vocabulary,
        n_positions=POSITIONS if setup.length else length,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config).to(setup.device).train()
    model.loss_type = "ForCausalLM"  # Its default, which transformers warns about if left unset.
    return model, setup.randint(vocabulary, setup.batch or batch, setup.length or length)


def _llama(setup: Setup, use_cache: bool = False) -> tuple[torch.nn.Module, torch.Tensor]:
    from transformers import LlamaConfig, LlamaForCausalLM

    layers, width, vocabulary, batch, length = setup.pick(
        (1, 64, 100, 2, 16), (3, 256, 2048, 6, 128), (8, 1024, 32000, 8, 1024)
    )
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=width // HEAD_WIDTH,
        num_key_value_heads=width // HEAD_WIDTH // 2,
        vocab_size=vocabulary,
        max_position_embeddings=2 * length,
        use_cache=use_cache,
    )
    return LlamaForCausalLM(config).to(setup.device).train(), setup.randint(
        vocabulary, setup.batch or batch, setup.length or length
    )

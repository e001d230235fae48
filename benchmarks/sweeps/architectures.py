"""A training step of many transformers architectures: `python -m benchmarks.sweeps.architectures`."""

import sys
from functools import partial

import torch
import transformers

from benchmarks.sweeps.harness import Step, main

_TINY = {
    **dict.fromkeys(
        ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "dim", "emb_dim"), 32
    ),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(
        ("encoder_attention_heads", "decoder_attention_heads", "num_experts", "num_local_experts"), 4
    ),
    **dict.fromkeys(
        ("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_inner"), 64
    ),
    **dict.fromkeys(("hidden_dim", "moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "rotary_dim"), 8),
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 1),
    **dict.fromkeys(("bos_token_id", "eos_token_id"), 2),
    "vocab_size": 200,
    "word_embed_proj_dim": 32,
    "image_size": 32,
    "patch_size": 8,
}
_STAGES = {"hidden_sizes": [8, 16, 32, 64], "depths": [1, 1, 1, 1]}

_CAUSAL = """bloom codegen cohere falcon gemma gemma2 gemma3_text gpt_bigcode gpt_neox gptj granite mamba
mistral mixtral mpt olmo2 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe rwkv stablelm starcoder2
xglm"""
_MASKED = """albert bert convbert deberta deberta-v2 distilbert electra fnet longformer mobilebert modernbert
mpnet roformer"""
_TRANSLATING = "bart marian mt5 pegasus switch_transformers t5"
_SEEING = "beit convnext dinov2 mobilenet_v2 poolformer regnet segformer swin"
_PARTICULAR = {
    "longformer": {"attention_window": 4},
    "mobilebert": {"intra_bottleneck_size": 32, "true_hidden_size": 32},
    "t5": {"decoder_start_token_id": 1},
    "rwkv": {"attention_hidden_size": 32},
    "switch_transformers": {
        "decoder_start_token_id": 1,
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    },
    "convnext": _STAGES | {"patch_size": 4},
    "poolformer": _STAGES,
    "regnet": _STAGES | {"groups_width": 8},
    "segformer": _STAGES | {"num_attention_heads": [1, 1, 2, 4]},
    "swin": {"depths": [2, 2], "num_heads": [2, 4], "window_size": 2, "patch_size": 4},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "wav2vec2": {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "mask_time_length": 2},
    "whisper": {"max_source_positions": 16, "suppress_tokens": None, "begin_suppress_tokens": None},
}


def _text(batch: int = 2, length: int = 16) -> dict[str, torch.Tensor]:
    tokens = torch.randint(3, 200, (batch, length))
    mask = torch.ones_like(tokens)
    mask[1, -4:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}


def _unmasked_text(**dimensions: int) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in _text(**dimensions).items() if name != "attention_mask"}


def _images(batch: int = 2) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, 32, 32), "labels": torch.arange(batch) % 2}


def _sound(batch: int = 2) -> dict[str, torch.Tensor]:
    return {"input_values": torch.randn(batch, 8000), "labels": torch.randint(3, 200, (batch, 5))}


def _spectra(batch: int = 2) -> dict[str, torch.Tensor]:
    return {"input_features": torch.randn(batch, 80, 32), "labels": torch.randint(3, 200, (batch, 5))}


ARCHITECTURES = {
    name: (model_class, _unmasked_text if name == "fnet" else batch_maker)
    for names, model_class, batch_maker in (
        (_CAUSAL, "AutoModelForCausalLM", _text),
        (_MASKED, "AutoModelForMaskedLM", _text),
        (_TRANSLATING, "AutoModelForSeq2SeqLM", _text),
        (_SEEING, "AutoModelForImageClassification", _images),
        ("wav2vec2", "AutoModelForCTC", _sound),
        ("whisper", "AutoModelForSpeechSeq2Seq", _spectra),
    )
    for name in names.split()
}
TAKE_A_LENGTH = " ".join((_CAUSAL, _MASKED, _TRANSLATING)).split()


def build(name: str, checkpointed: bool = False, **dimensions: int) -> Step:
    """`dimensions` are `batch` and `length`."""
    model_class, batch_maker = ARCHITECTURES[name]
    torch.manual_seed(0)
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {
        key: size for key, size in _TINY.items() if key in defaults and not isinstance(defaults[key], list)
    }
    config = transformers.AutoConfig.for_model(name, **sizes | _PARTICULAR.get(name, {}))
    model = getattr(transformers, model_class).from_config(config).train()
    if checkpointed:  # A model that has no such switch does not run, and is listed so.
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = batch_maker(**dimensions)

    def step() -> None:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()

    step()
    return step


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    cases = {
        name + suffix: partial(build, name, checkpointed=bool(suffix))
        for suffix in ("", "+checkpointing")
        for name in ARCHITECTURES
    }
    counted = ("shape", "dtype", "strides", "leaf_ops", "scalar")
    sys.exit(main(cases, "architectures", counted, target=0.95))

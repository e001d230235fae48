"""Real workloads with random weights, to hold a replay against the step that it came from."""

from benchmarks.zoo import language, small_models, vision
from benchmarks.zoo.plain import record_plain
from benchmarks.zoo.workload import Workload

WORKLOADS: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        Workload("tiny_ops", small_models.tiny_ops, compute_bound=False),
        Workload("gpt2", language.gpt2),
        Workload("llama", language.llama),
        Workload("resnet", vision.resnet),
        Workload("vit", vision.vit),
        Workload("roberta_qa", language.roberta_qa),
        Workload("embedding_bags", small_models.embedding_bags),
        Workload("lstm", small_models.lstm),
        Workload("expert_routing", small_models.expert_routing),
        Workload("gradient_penalty", small_models.gradient_penalty),
        Workload("autocast_bf16", language.autocast_bf16),
        Workload("checkpointing", language.checkpointing),
        Workload("kv_sampling", language.kv_sampling, compute_bound=False),
    )
}

__all__ = ["WORKLOADS", "Workload", "record_plain"]

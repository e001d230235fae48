"""Image classifiers, built from configurations alone."""

import torch

from benchmarks.zoo.workload import LEARNING_RATE, Setup, Step, training_step

CLASSES = 100


def resnet(setup: Setup) -> Step:
    """Convolutions, batch norm, pooling and SGD with momentum."""
    from transformers import ResNetConfig, ResNetForImageClassification

    widths, depths, batch, pixels = setup.pick(
        ([8, 16], [1, 1], 2, 32),
        ([32, 64, 128, 256], [2, 2, 2, 2], 24, 96),
        ([64, 128, 256, 512], [3, 4, 6, 3], 128, 224),
        sample=([32, 64, 128], [1, 1, 1], 16, 96),
    )
    config = ResNetConfig(
        embedding_size=widths[0], hidden_sizes=widths, depths=depths, layer_type="basic", num_labels=CLASSES
    )
    model = ResNetForImageClassification(config).to(setup.device).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    batch, pixels = setup.batch or batch, setup.length or pixels
    images, labels = setup.randn(batch, 3, pixels, pixels), setup.randint(CLASSES, batch)
    return training_step(setup, lambda: model(images, labels=labels).loss, optimizer)


def vit(setup: Setup) -> Step:
    """Patch embedding, attention without a mask and fused AdamW."""
    from transformers import ViTConfig, ViTForImageClassification

    layers, width, batch, pixels = setup.pick((1, 64, 2, 32), (4, 256, 12, 128), (12, 768, 32, 224))
    config = ViTConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 32,
        image_size=pixels,
        patch_size=16,
        num_labels=CLASSES,
    )
    model = ViTForImageClassification(config).to(setup.device).train()
    # Inductor fuses the update itself, and cannot see into the fused kernel.
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=None if setup.compile else True)
    batch = setup.batch or batch
    images, labels = setup.randn(batch, 3, pixels, pixels), setup.randint(CLASSES, batch)
    return training_step(setup, lambda: model(images, labels=labels).loss, optimizer)

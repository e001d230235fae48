"""Fine-tuning with Hugging Face's Trainer and LoRA, as a plain script. It needs the `bench` extra."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

VOCABULARY, LENGTH = 2048, 128

config = LlamaConfig(
    num_hidden_layers=4, hidden_size=256, intermediate_size=768, num_attention_heads=8, vocab_size=VOCABULARY
)
adapters = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], lora_dropout=0.05, task_type="CAUSAL_LM")
model = get_peft_model(LlamaForCausalLM(config), adapters)
data = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (200, LENGTH))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, max_steps=20, per_device_train_batch_size=4, save_strategy="no", report_to=[], use_cpu=True
    )
    Trainer(model, arguments, train_dataset=data).train()

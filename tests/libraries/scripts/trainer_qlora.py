"""A saved model, loaded in 4 bits and fine-tuned under Trainer with a paged 8-bit optimizer."""

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, Trainer, TrainingArguments

config = LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=2, num_attention_heads=16, vocab_size=1000
)
AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("base")
quantization = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16, bnb_4bit_use_double_quant=True
)
model = AutoModelForCausalLM.from_pretrained("base", quantization_config=quantization, device_map="auto")
model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(r=16, target_modules="all-linear"))
samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (200, 1024))]
arguments = TrainingArguments(
    "out", per_device_train_batch_size=8, num_train_epochs=1, bf16=True, optim="paged_adamw_8bit", disable_tqdm=True
)
Trainer(model, arguments, train_dataset=samples).train()

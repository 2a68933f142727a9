"""Supervised fine-tuning with TRL, on a dataset of texts."""

from datasets import Dataset
from transformers import Qwen2Config, Qwen2ForCausalLM
from trl import SFTConfig, SFTTrainer
from words import make_tokenizer, sentences

config = Qwen2Config(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=2, num_attention_heads=16, num_key_value_heads=4,
    vocab_size=32000,
)  # fmt: skip
arguments = SFTConfig("out", per_device_train_batch_size=8, max_steps=25, bf16=True, disable_tqdm=True)
texts = Dataset.from_dict({"text": sentences(200, 1023)})
SFTTrainer(Qwen2ForCausalLM(config), arguments, train_dataset=texts, processing_class=make_tokenizer()).train()

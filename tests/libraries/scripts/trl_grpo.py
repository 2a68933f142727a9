"""GRPO with TRL. It generates in every fourth step, and learns from those completions four times."""

from datasets import Dataset
from transformers import AutoModelForCausalLM, Qwen2Config
from trl import GRPOConfig, GRPOTrainer
from words import make_tokenizer, sentences

config = Qwen2Config(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=2, num_attention_heads=8, num_key_value_heads=2,
    vocab_size=1000,
)  # fmt: skip
AutoModelForCausalLM.from_config(config).save_pretrained("policy")
arguments = GRPOConfig(
    "out",
    per_device_train_batch_size=8,
    num_generations=4,
    num_iterations=4,
    max_completion_length=24,
    max_steps=1000,
    bf16=True,
    disable_tqdm=True,
)


def reward(completions, **_):
    return [float(len(text)) for text in completions]


prompts = Dataset.from_dict({"prompt": sentences(200, 32)})
GRPOTrainer("policy", reward, arguments, train_dataset=prompts, processing_class=make_tokenizer()).train()

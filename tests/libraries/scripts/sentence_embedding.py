"""Contrastive training with sentence-transformers, and then embedding some sentences."""

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel
from words import make_tokenizer, sentences

config = BertConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, num_attention_heads=16)
BertModel(config).save_pretrained("encoder")
make_tokenizer().save_pretrained("encoder")
model = SentenceTransformer("encoder")
texts = sentences(3200, 256)
pairs = Dataset.from_dict({"anchor": texts, "positive": texts[::-1]})
arguments = SentenceTransformerTrainingArguments(
    "out", per_device_train_batch_size=128, num_train_epochs=1, bf16=True, disable_tqdm=True
)
SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train()
model.encode(texts[:64])

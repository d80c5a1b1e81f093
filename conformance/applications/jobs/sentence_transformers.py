"""Embeds and ranks sentences with a BERT."""

from pathlib import Path

from sentence_transformers import SentenceTransformer, util
from transformers import BertConfig, BertModel, BertTokenizer

words = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat dog sits runs".split()
config = BertConfig(vocab_size=10, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
BertModel(config).save_pretrained("bert")
Path("bert/vocab.txt").write_text("\n".join(words))
BertTokenizer.from_pretrained("bert", model_max_length=16).save_pretrained("bert")
vectors = SentenceTransformer("./bert").encode(["a cat sits", "dog runs", "cat"], convert_to_tensor=True)
results = [vectors, util.semantic_search(vectors[:1], vectors)]

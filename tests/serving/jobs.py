LLAMA_8B = {"layers": 32, "hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "vocab": 128256, "gated": True}
LLAMA_70B = LLAMA_8B | {"layers": 80, "hidden": 8192, "ffn": 28672, "heads": 64}
WITH_EXPERTS = LLAMA_8B | {"layers": 8, "experts": 16, "experts_per_token": 2, "expert_ffn": 1024}


def job(model=LLAMA_8B, gpu="H100", layout=(), **serving):
    lengths = {"input_tokens": 1000, "output_tokens": 100}
    cluster = {"gpu": gpu} if gpu else {}
    return {"model": model, "serving": lengths | serving, "cluster": cluster, "layout": dict(layout)}

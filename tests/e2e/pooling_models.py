"""Models that embed or rerank, made of a random decoder as Qwen3's are. An id is a byte."""

import json
import shutil

END = 256  # <|endoftext|>
LONGEST = 400


def change(path, **members):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | members))


def with_modules(source, folder, *names):
    shutil.copytree(source, folder)
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": name if i else ""}
        for i, name in enumerate(["Transformer", *names])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    change(folder / "sentence_bert_config.json", max_seq_length=LONGEST)


def write_embedder(source, folder):
    with_modules(source, folder, "Pooling", "Normalize")
    change(folder / "Pooling/config.json", pooling_mode="lasttoken")
    change(folder / "config_sentence_transformers.json", prompts={"query": "Q: "})
    single = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "e", "type_id": 0}}]
    tokens = {"e": {"id": "e", "ids": [END], "tokens": ["<|endoftext|>"]}}
    processor = {"type": "TemplateProcessing", "single": single, "special_tokens": tokens}
    change(folder / "tokenizer.json", post_processor=processor)
    return folder


def write_reranker(source, folder):
    with_modules(source, folder, "LogitScore")
    change(folder / "LogitScore/config.json", true_token_id=ord("y"), false_token_id=ord("n"))
    change(folder / "config.json", is_original_qwen3_reranker=True)
    return folder


def encoder_flags(source, folder):
    """Adds the models `embed` and `rerank` to a server."""
    embedder = write_embedder(source, folder / "embedder")
    reranker = write_reranker(source, folder / "reranker")
    return ["--model", f"embed={embedder}", "--model", f"rerank={reranker}"]

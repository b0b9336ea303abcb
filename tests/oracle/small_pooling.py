"""Random models that embed or rerank, as transformers and sentence-transformers save them."""

import string

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer, models, pre_tokenizers, processors

LONGEST = 500  # tokens
LETTERS = string.ascii_lowercase

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and"
    ' the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {INSTRUCTION}\n<Query>: QUERY\n<Document>: DOCUMENT<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
JUDGE_TEMPLATE = (
    JUDGE.replace("QUERY", "{{ messages[0].content }}")
    .replace("DOCUMENT", "{{ messages[1].content }}")
    .replace("</think>\n\n", "</think>{{ '\\n\\n' }}")
)


def wrapped(tokenizer, specials, single, pair, **settings):
    tokenizer.add_special_tokens(specials)
    ids = [(token, tokenizer.token_to_id(token)) for token in specials]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, ids)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=LONGEST, **settings
    )


def word_pieces():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    tokens = [*specials, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    single, pair = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
    return wrapped(tokenizer, specials, single, pair, pad_token="[PAD]", model_input_names=inputs)


def unigrams():
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer = Tokenizer(models.Unigram([(t, -1.0) for t in [*specials, "▁", *LETTERS]], 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    single, pair = "<s> $A </s>", "<s> $A </s> </s> $B </s>"
    return wrapped(tokenizer, specials, single, pair, pad_token="<pad>")


def byte_pairs(end=""):
    """With a token that ends in a quote and "yes", as a decoy for the search of the vocabulary."""
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), ('"', "yes")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), '"yes', "ye", "yes", "no"]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    settings = {"pad_token": specials[0], "eos_token": specials[2]}
    return wrapped(tokenizer, specials, f"$A {end}".strip(), "$A $B", **settings)


def save_random(folder, architecture, tokenizer, **settings):
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 96, "intermediate_size": 160}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_labels": 1}
    sizes |= {"max_position_embeddings": 512, "pad_token_id": tokenizer.pad_token_id}
    if architecture.startswith("Qwen3"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 64}
    kind = getattr(transformers, architecture)
    model, random = kind(kind.config_class(**sizes | settings)), np.random.default_rng(1)
    for name, tensor in model.state_dict().items():
        centre = tensor.ndim == 1 and "bias" not in name
        spread = 0.2 if tensor.ndim == 1 else tensor.shape[1] ** -0.5
        tensor.copy_(torch.from_numpy(random.normal(centre, spread, tensor.shape)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_embedder(folder, architecture, tokenizer, pooling, *more, truncate_dim=None, **settings):
    body = Transformer(save_random(folder / "body", architecture, tokenizer, **settings))
    model = SentenceTransformer(
        modules=[body, Pooling(96, pooling), *more], truncate_dim=truncate_dim
    )
    model.save(str(folder), create_model_card=False)
    return model.encode


def save_cross_encoder(folder, architecture, tokenizer, **settings):
    model = CrossEncoder(save_random(folder / "body", architecture, tokenizer, **settings))
    model.save(str(folder), create_model_card=False)
    return model.predict


def save_judge(folder, architecture):
    """Qwen3-Reranker without sentence-transformers, scored as its model card does."""
    tokenizer = byte_pairs()
    model = getattr(transformers, architecture).from_pretrained(
        save_random(folder, architecture, tokenizer)
    )

    def score(query, document):
        prompt = JUDGE.replace("QUERY", query).replace("DOCUMENT", document)
        logits = model(**tokenizer(prompt, return_tensors="pt")).logits.detach()[0]
        if logits.ndim == 1:
            return logits.sigmoid().item()
        return logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()

    return lambda pairs: np.array([score(*pair) for pair in pairs])


def save_logit_score(folder):
    tokenizer = byte_pairs()
    tokenizer.chat_template = JUDGE_TEMPLATE
    return save_cross_encoder(folder, "Qwen3ForCausalLM", tokenizer, tie_word_embeddings=True)


# Each saves a model in a folder of its name, and gives its function of texts, or of pairs.
EMBEDDERS = {
    "bert": lambda at: save_embedder(
        at, "BertModel", word_pieces(), "mean", truncate_dim=40, hidden_act="gelu_new"
    ),
    "xlm-roberta": lambda at: save_embedder(at, "XLMRobertaModel", unigrams(), "cls", Normalize()),
    "qwen3": lambda at: save_embedder(
        at, "Qwen3Model", byte_pairs("<|endoftext|>"), "lasttoken", Normalize()
    ),
}
RERANKERS = {
    "bert-classifier": lambda at: save_cross_encoder(
        at, "BertForSequenceClassification", word_pieces()
    ),
    "roberta-classifier": lambda at: save_cross_encoder(
        at, "RobertaForSequenceClassification", unigrams(), type_vocab_size=1
    ),
    "Qwen3-Reranker-causal": lambda at: save_judge(at, "Qwen3ForCausalLM"),
    "Qwen3-Reranker-seq-cls": lambda at: save_judge(at, "Qwen3ForSequenceClassification"),
    "logit-score": save_logit_score,
}

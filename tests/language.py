"""Small decoders of Hugging Face's, with a tokenizer that the test trains."""

import json

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = "".join(
    f"The {n} cats sat on mat {n * n}, and it's what they'd like.\n\n  def f(x):\n\treturn x\n" for n in range(300)
)
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _splitter(kind):
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind in ("gpt2", "smollm"):
        return whole if kind == "gpt2" else pre_tokenizers.Sequence([pre_tokenizers.Digits(True), whole])
    words = Regex(_WORDS.replace("DIGITS", r"\p{N}{1,3}" if kind == "llama3" else r"\p{N}"))
    return pre_tokenizers.Sequence(
        [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )


def tokenizer(kind="qwen2"):
    special = ["<|end|>", "<|start|>"]
    if kind == "sentencepiece":
        found = Tokenizer(models.BPE(byte_fallback=True))
        found.pre_tokenizer, found.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=special, show_progress=False)
        found.train_from_iterator(TEXT.split("\n"), trainer)
        learned = json.loads(found.to_str())["model"]
        vocabulary = learned["vocab"] | {f"<0x{byte:02X}>": len(learned["vocab"]) + byte for byte in range(256)}
        found.model = models.BPE(vocabulary, list(map(tuple, learned["merges"])), byte_fallback=True)
    else:
        found = Tokenizer(models.BPE())
        found.pre_tokenizer, found.decoder = _splitter(kind), decoders.ByteLevel()
        options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        found.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=380, show_progress=False, **options))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=found, eos_token="<|end|>", chat_template=TEMPLATE)


def decoder(kind="llama", outliers=1.0, **options):
    """Its predictions are clear ones. `outliers` enlarges two channels after each norm, as trained decoders do."""
    sizes = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True, "use_cache": False}
    if kind == "qwen2":
        del sizes["head_dim"]
    config = transformers.AutoConfig.for_model(kind, **sizes | {"initializer_range": 0.08} | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for each in (each for each in model.parameters() if each.ndim == 1):
            each += 0.2 * torch.randn_like(each)
        model.model.norm.weight *= 5 * (64 / config.hidden_size) ** 0.5
        for layer in model.model.layers:
            readers = {layer.input_layernorm: layer.self_attn, layer.post_attention_layernorm: layer.mlp}
            for norm, part in readers.items():
                norm.weight[[3, 40]] *= outliers
                for name in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                    if hasattr(part, name):
                        getattr(part, name).weight[:, [3, 40]] /= outliers
    return model


def tokens(count=4, length=32):
    return torch.randint(384, (count, length))


def saved(folder, kind="llama", **options):
    for part in (decoder(kind, **options), tokenizer()):
        part.save_pretrained(folder)
    return folder


def divergence(logits, wanted):
    own, exact = logits.detach().double().log_softmax(-1), wanted.detach().double().log_softmax(-1)
    return float((exact.exp() * (exact - own)).sum(-1).mean())

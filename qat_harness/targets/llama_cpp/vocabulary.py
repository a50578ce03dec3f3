"""A Hugging Face tokenizer and its chat template, as llama.cpp reads them."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from qat_harness.errors import ExportError
from qat_harness.targets.base import Subject
from qat_harness.targets.language_models import NO_TOKENIZER, tokenizer_of
from qat_harness.targets.llama_cpp.runtime import Session, find_library

_PROBE = "It's 12345 km,  isn't it?\n\n  def f(x):\n\treturn x**2  # naïve 日本語 🙂"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def definition_of(tokenizer: Any) -> dict[str, Any]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    definition = {} if backend is None else json.loads(backend.to_str())
    if (kind := definition.get("model", {}).get("type", type(tokenizer).__name__)) != "BPE":
        raise ExportError(f"export=gguf holds a BPE tokenizer, but this model's is {kind}.")
    return definition


def _splitting(definition: dict[str, Any]) -> str:
    """llama.cpp knows by name how a text is cut before its pieces are merged. `caveats` tries the choice out."""
    first = definition["pre_tokenizer"] or {}
    steps = first.get("pretokenizers", [first])
    patterns = "".join(step["pattern"].get("Regex", "") for step in steps if step.get("type") == "Split")
    if r"\p{N}{1,3}" in patterns:
        return "llama-bpe"
    if r"\p{N}" in patterns:
        return "tekken" if r"\p{Lu}" in patterns else "qwen2"
    return "smollm" if any(step.get("type") == "Digits" for step in steps) else "gpt-2"


def _tokens(definition: dict[str, Any], count: int) -> tuple[list[str], list[gguf.TokenType]]:
    """One for each row of the embedding, which may have more than the tokenizer uses."""
    has_bytes = definition["model"].get("byte_fallback")
    known = {
        number: (text, gguf.TokenType.BYTE if has_bytes and _BYTE.fullmatch(text) else gguf.TokenType.NORMAL)
        for text, number in definition["model"]["vocab"].items()
    }
    for added in definition["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        known[added["id"]] = added["content"], kind
    rows = [known.get(number, (f"[PAD{number}]", gguf.TokenType.UNUSED)) for number in range(count)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _add_merges(writer: gguf.GGUFWriter, tokenizer: Any, definition: dict[str, Any], tokens: list[str]) -> None:
    merges = [each.split(" ") if isinstance(each, str) else each for each in definition["model"]["merges"]]
    if not definition["model"].get("byte_fallback"):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting(definition))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        return
    # SentencePiece joins the pair whose result scores highest, which is the one whose merge comes first.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, count: int) -> None:
    if tokenizer is None:
        writer.add_tokenizer_model("no_vocab")
        return
    definition = definition_of(tokenizer)
    tokens, kinds = _tokens(definition, count)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _add_merges(writer, tokenizer, definition, tokens)
    for role in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None and number < count:
            getattr(writer, f"add_{role}_token_id")(number)
    framed = tokenizer("a")["input_ids"]
    writer.add_add_bos_token(framed[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(framed[-1] == tokenizer.eos_token_id)
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def caveats(subject: Subject, path: Path) -> list[str]:
    if (tokenizer := tokenizer_of(subject)) is None:
        return [NO_TOKENIZER]
    if find_library() is None:
        return []
    wanted = tokenizer(_PROBE, add_special_tokens=False)["input_ids"]
    if Session(path).tokenize(_PROBE) == wanted:
        return []
    return [f"llama.cpp cuts some text into other tokens than the model's tokenizer does, such as {_PROBE!r}."]

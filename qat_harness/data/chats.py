"""Conversations in the model's own chat template. Only the assistant's tokens are learned and scored."""

import warnings
from functools import partial
from itertools import takewhile
from typing import Any

import jinja2
import torch
from torch import Tensor

from qat_harness.data.base import Data, Sampling, balanced_order, digest, hold_out
from qat_harness.data.in_memory import Batches
from qat_harness.errors import DataError, HarnessWarning

_IGNORED = -100
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'


def _message(place: str, given: Any) -> dict[str, Any]:
    message = given if isinstance(given, dict) else {}
    role, content = str(message.get("role")).strip().lower(), message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if role not in _ROLES or not isinstance(content, str):
        raise DataError(f"{place} has a message with no text as `content`, or no `role` of {', '.join(_ROLES)}.")
    return message | {"role": role, "content": content}


def _answers(messages: list[dict[str, Any]], text: str, tokenizer: Any) -> list[tuple[int, int]]:
    """Where each stands in the text, with the first character of whatever ends its turn."""
    found, end = [], 0
    for at, message in enumerate(messages):
        if message["role"] != "assistant" or at == 0:
            continue
        prompt = tokenizer.apply_chat_template(messages[:at], tokenize=False, add_generation_prompt=True)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, text, strict=False)))
        start = text.find(content := message["content"].strip(), max(end, shared))
        if start >= 0:  # a template may leave an earlier turn's reasoning out
            after = text[start + len(content) :]
            end = len(text) - len(after.lstrip())
            found.append((start, end + 1))
    return found


def _encoded(place: str, given: Any, tokenizer: Any) -> Tensor:
    """`(2, tokens)`: the ids, and the same as labels."""
    if not isinstance(given, list) or not given:
        raise DataError(f"{place} has no list of `messages`, as other rows do. Write each row as {_EXAMPLE}.")
    messages = [_message(place, each) for each in given]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        answers = _answers(messages, text, tokenizer)
    except jinja2.TemplateError as error:
        raise DataError(f"{place} does not suit the model's chat template: {error}") from None
    if not answers:
        raise DataError(f"{place} has no answer of the assistant's, so there is nothing to learn from it.")
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, ends) = torch.tensor(found["input_ids"]), torch.tensor(found["offset_mapping"]).T
    is_answer = torch.stack([(starts < end) & (ends > start) for start, end in answers]).any(0)
    return torch.stack([ids, ids.where(is_answer, _IGNORED)])


def _fitting(chats: list[Tensor], length: int, split: str) -> list[Tensor]:
    cut = [chat[:, : length + 1] for chat in chats]
    kept = [chat for chat in cut if (chat[1, 1:] != _IGNORED).any()]
    longest = max(chat.shape[1] for chat in chats) - 1
    remedy = f"dataset.sequence_length={longest} holds them all."
    if not kept:
        raise DataError(f"No {split} chat reaches its answer within {length} tokens. {remedy}")
    if longer := sum(chat.shape[1] > length + 1 for chat in chats):
        warnings.warn(
            f"{longer} of the {len(chats)} {split} chats are cut at {length} tokens, and {len(chats) - len(kept)} of "
            f"those are left out for want of an answer. {remedy}",
            HarnessWarning,
            stacklevel=2,
        )
    return kept


def _batch(chats: list[Tensor], indices: Tensor) -> tuple[Tensor, Tensor]:
    """A short chat is filled up with its own tokens, which count for nothing, but show calibration real text."""
    picked = [chats[at] for at in indices]
    places = torch.arange(max(chat.shape[1] for chat in picked))
    ids, labels = torch.stack([chat[:, places % chat.shape[1]] for chat in picked], 1)
    is_real = places < torch.tensor([chat.shape[1] for chat in picked])[:, None]
    return ids[:, :-1], labels.where(is_real, _IGNORED)[:, 1:]


def chat_data(splits: dict[str, dict[str, Any]], sampling: Sampling, length: int, tokenizer: Any) -> Data:
    """`splits` has each row's messages, by the row's place. A sample is one chat."""
    if not getattr(tokenizer, "chat_template", None):
        raise DataError(
            "The data has chat `messages`, but the model has no chat template. "
            'Name its instruction-tuned version, or write the rows as {"text": "..."}.'
        )
    chats: list[Tensor] = []
    indices = {}
    for split, rows in splits.items():
        found = _fitting([_encoded(place, given, tokenizer) for place, given in rows.items()], length, split)
        indices[split] = len(chats) + torch.arange(len(found))
        chats += found
    indices["train"] = indices["train"][balanced_order(torch.zeros_like(indices["train"]))]
    if "test" not in indices:
        indices["train"], indices["test"] = hold_out(indices["train"], sampling.val_fraction)
    indices["train"], indices["test"] = indices["train"][: sampling.train_size], indices["test"][: sampling.test_size]
    if "val" not in indices:
        indices["train"], indices["val"] = hold_out(indices["train"], sampling.val_fraction)
    loaders: dict[str, Any] = {
        split: Batches(each, partial(_batch, chats), sampling.batch_size, shuffle=split == "train")
        for split, each in indices.items()
    }
    fingerprint = digest(*chats, *(indices[split] for split in sorted(indices)), sampling.batch_size)
    return Data(**loaders, calibration=loaders["train"], fingerprint=fingerprint, shape=(length,))

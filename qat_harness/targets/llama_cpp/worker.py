"""A program that runs one GGUF file in llama.cpp's shared library, and answers requests on its standard streams.

It is a process of its own because llama.cpp aborts on an error, and brings OpenMP and BLAS libraries that may clash
with torch's. A request is a line of JSON. An answer is its length in eight bytes, and then so many bytes.
"""

import ctypes
import json
import os
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int8, c_int32, c_uint32, c_void_p
from typing import Any

_ROOM = 1024  # bytes; more than any release's settings take, which are passed by value


class _ModelSettings(ctypes.Structure):
    _fields_ = (("all", c_void_p * (_ROOM // 8)),)


class _ContextSettings(ctypes.Structure):
    """Only its first fields are the same in every release."""

    _fields_ = (("n_ctx", c_uint32), ("n_batch", c_uint32), ("others", c_void_p * (_ROOM // 8)))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        *((name, c_void_p) for name in ("embd", "pos", "n_seq_id", "seq_id")),
        ("logits", POINTER(c_int8)),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "backend_init": (None,),
    "model_default_params": (_ModelSettings,),
    "model_load_from_file": (c_void_p, c_char_p, _ModelSettings),
    "model_get_vocab": (c_void_p, c_void_p),
    "vocab_n_tokens": (c_int32, c_void_p),
    "tokenize": (c_int32, c_void_p, c_char_p, c_int32, POINTER(c_int32), c_int32, c_bool, c_bool),
    "context_default_params": (_ContextSettings,),
    "init_from_model": (c_void_p, c_void_p, _ContextSettings),
    "free": (None, c_void_p),
    "set_n_threads": (None, c_void_p, c_int32, c_int32),
    "get_memory": (c_void_p, c_void_p),
    "memory_clear": (None, c_void_p, c_bool),
    "decode": (c_int32, c_void_p, _Batch),
    "get_logits": (c_void_p, c_void_p),
}


class _Model:
    def __init__(self, library: str, path: str, threads: int) -> None:
        self.llama = llama = ctypes.CDLL(library)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(llama, f"llama_{name}")
            function.restype, function.argtypes = result, arguments
        llama.ggml_backend_load_all_from_path(os.fsencode(os.path.dirname(library)))
        llama.llama_backend_init()
        self.model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
        if not self.model:
            sys.exit(1)
        self.vocabulary = llama.llama_model_get_vocab(self.model)
        self.threads, self.context, self.longest = threads, None, 0

    def _make_room(self, length: int) -> None:
        self.llama.llama_free(self.context)
        settings = self.llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = self.longest = max(256, 1 << (length - 1).bit_length())
        self.context = self.llama.llama_init_from_model(self.model, settings)
        if not self.context:
            sys.exit(1)
        self.llama.llama_set_n_threads(self.context, self.threads, self.threads)

    def logits(self, tokens: list[int]) -> bytes:
        llama, count = self.llama, len(tokens)
        if count > self.longest:
            self._make_room(count)
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        batch = _Batch(count, (c_int32 * count)(*tokens), logits=(c_int8 * count)(*[1] * count))
        if llama.llama_decode(self.context, batch):
            sys.exit(1)
        size = 4 * count * llama.llama_vocab_n_tokens(self.vocabulary)
        return ctypes.string_at(llama.llama_get_logits(self.context), size)

    def tokenize(self, text: str) -> bytes:
        raw = text.encode()
        tokens = (c_int32 * (4 * len(raw) + 4))()
        count = self.llama.llama_tokenize(self.vocabulary, raw, len(raw), tokens, len(tokens), False, True)
        return bytes(tokens)[: 4 * count]


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the library prints must not get among them
    model = _Model(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    for line in sys.stdin:
        method, argument = json.loads(line)
        answer = getattr(model, method)(argument)
        answers.write(len(answer).to_bytes(8, "little"))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    main()

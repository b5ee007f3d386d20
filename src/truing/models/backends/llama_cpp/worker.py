"""The process that holds llama.cpp, which aborts on a file that it cannot run. So it must not be truing's own.

It reads one JSON request a line, and answers each with a line of JSON and then any arrays as raw float32.
"""

import ctypes
import json
import os
import re
import signal
import sys
from typing import Any

import llama_cpp
import numpy as np

llama: Any = llama_cpp  # Its functions take ctypes pointers, which type checkers cannot follow.
_LOG_ERROR = 4
_ADDED = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED | llama.LLAMA_TOKEN_ATTR_UNKNOWN


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        os.write(2, text)


class _Runtime:
    def __init__(self, path: str) -> None:
        self._path = os.fsencode(path)
        self._vocabulary = llama.llama_model_get_vocab(self._open(vocab_only=True))
        self._size = llama.llama_vocab_n_tokens(self._vocabulary)
        self._model = self._context = None
        self.arrays: list[np.ndarray] = []

    def vocabulary(self) -> dict[str, Any]:
        vocabulary, tokens = self._vocabulary, range(self._size)
        attributes = [llama.llama_vocab_get_attr(vocabulary, token) for token in tokens]
        return {
            "names": [llama.llama_vocab_get_text(vocabulary, token).decode(errors="replace") for token in tokens],
            "pieces": [self._piece(token).decode("latin-1") for token in tokens],  # A piece may be half a character.
            "added": [token for token in tokens if attributes[token] & _ADDED],
            "shown": [token for token in tokens if attributes[token] & llama.LLAMA_TOKEN_ATTR_USER_DEFINED],
            "ends": [token for token in tokens if llama.llama_vocab_is_eog(vocabulary, token)],
            "bos": llama.llama_vocab_bos(vocabulary),
            "eos": llama.llama_vocab_eos(vocabulary),
            "adds_bos": llama.llama_vocab_get_add_bos(vocabulary),
            "adds_eos": llama.llama_vocab_get_add_eos(vocabulary),
        }

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        raw = text.encode()
        ids = (llama.llama_token * (4 * len(raw) + 8))()
        return ids[: llama.llama_tokenize(self._vocabulary, raw, len(raw), ids, len(ids), add_special, parse_special)]

    def load(self, **placement: int) -> None:
        self._model = self._open(**placement)
        if llama.llama_model_has_encoder(self._model) or llama.llama_model_is_diffusion(self._model):
            sys.exit("it is no autoregressive language model")

    def has_gpu(self) -> bool:
        return bool(llama.llama_supports_gpu_offload())

    def release(self) -> None:
        self._free_context()
        if self._model:
            llama.llama_model_free(self._model)
        self._model = None

    def start(self, **sizes: int) -> None:
        """An empty context."""
        if not self._model:
            sys.exit("its weights are not loaded")
        self._free_context()
        options = _set(llama.llama_context_default_params(), pooling_type=llama.LLAMA_POOLING_TYPE_NONE, **sizes)
        self._context = llama.llama_init_from_model(self._model, options)
        if not self._context:
            sys.exit("it found no memory for the context")

    def fork(self, pairs: list[tuple[int, int]]) -> None:
        """Whole sequences are copied, which recurrent models allow too."""
        for source, copy in pairs:
            llama.llama_memory_seq_cp(llama.llama_get_memory(self._context), source, copy, -1, -1)

    def decode(self, entries: list[tuple[int, int, int, bool]], hidden: bool) -> None:
        """Each entry is a token, its position, its sequence, and whether its logits are wanted."""
        batch = llama.llama_batch_init(len(entries), 0, 1)
        batch.n_tokens = len(entries)
        for at, (token, position, sequence, is_wanted) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, is_wanted or hidden
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        llama.llama_set_embeddings(self._context, hidden)
        if status := llama.llama_decode(self._context, batch):
            sys.exit(f"llama_decode returned {status}")
        llama.llama_batch_free(batch)
        wanted = [at for at, entry in enumerate(entries) if entry[3]]
        outputs = [(llama.llama_get_logits_ith, self._size)]
        outputs += [(llama.llama_get_embeddings_ith, llama.llama_model_n_embd_out(self._model))] * hidden
        self.arrays = [np.ctypeslib.as_array(row(self._context, at), (size,)) for row, size in outputs for at in wanted]

    def quantize(self, out: str, type: str, threads: int, tensor_types: dict[str, int], importance: str | None) -> None:
        """What `llama-quantize` does with --tensor-type and --imatrix. Each list ends with an empty entry."""
        file_type = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{type}")
        options = _set(llama.llama_model_quantize_default_params(), ftype=file_type, nthread=threads)
        overrides = [(f"^{re.escape(name)}$".encode(), own) for name, own in tensor_types.items()]
        options.tt_overrides = (llama.llama_model_tensor_override * (len(overrides) + 1))(*overrides)
        if vectors := dict(np.load(importance)) if importance else {}:
            pointer = ctypes.POINTER(ctypes.c_float)
            entries = [(name.encode(), one.ctypes.data_as(pointer), one.size) for name, one in vectors.items()]
            options.imatrix = (llama.llama_model_imatrix_data * (len(entries) + 1))(*entries)
        if llama.llama_model_quantize(self._path, os.fsencode(out), ctypes.byref(options)):
            sys.exit(1)

    def _open(self, **options: int) -> Any:
        model = llama.llama_model_load_from_file(self._path, _set(llama.llama_model_default_params(), **options))
        return model or sys.exit(1)  # The log has said why.

    def _piece(self, token: int) -> bytes:
        buffer = ctypes.create_string_buffer(256)
        if (length := llama.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)) < 0:
            buffer = ctypes.create_string_buffer(-length)
            length = llama.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)
        return buffer.raw[:length]

    def _free_context(self) -> None:
        if self._context:
            llama.llama_free(self._context)
        self._context = None


def _set(structure: Any, **fields: int) -> Any:
    for name, value in fields.items():
        setattr(structure, name, value)
    return structure


def main(path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends with its input, when the parent does.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever llama.cpp prints must stay out of the answers.
    llama.llama_log_set(_log, None)
    llama.llama_backend_init()
    runtime = _Runtime(path)
    for line in sys.stdin.buffer:
        name, arguments = json.loads(line)
        result = getattr(runtime, name)(**arguments)
        arrays, runtime.arrays = runtime.arrays, []
        answers.write(json.dumps([result, sum(map(len, arrays))]).encode() + b"\n")
        answers.writelines(array.data for array in arrays)
        answers.flush()


if __name__ == "__main__":
    main(sys.argv[1])

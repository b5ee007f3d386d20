"""A script that runs auto-round, and the copy of llama.cpp's converter in it.

Importing auto-round patches transformers, so that must not happen in truing's own process.
"""

import json
import sys
from pathlib import Path
from typing import Any

import auto_round
import gguf
from auto_round.export.export_to_gguf.llama_cpp_conversion import get_conversion
from transformers import AutoModelForCausalLM, AutoTokenizer

# llama.cpp's names for pre-tokenizers, by their rules. The converter knows them only by a hash of token ids, which
# changes with any new vocabulary.
_CONTRACTIONS, _REST = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|", r"| ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_CONTRACTIONS + r"\p{N}" + _REST + _SPACES, "ByteLevel"): "qwen2",
    (_CONTRACTIONS + r"\p{N}{1,3}" + _REST + _SPACES, "ByteLevel"): "llama-bpe",
}
_NO_SENTENCEPIECE = "it has no tokenizer.model. Copy that file from its base model into its folder"


class _WithAnyMember:
    """The converter is newer than gguf's release. It names architectures that gguf lacks beside Qwen's and Gemma's."""

    def __init__(self, members: Any) -> None:
        self._members = members

    def __getattr__(self, name: str) -> Any:
        return getattr(self._members, name, name)


def _pre_tokenizer(tokenizer: Any) -> str | None:
    whole = json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"] or {"type": None}
    rules = (one.get("pattern", {}).get("Regex", one["type"]) for one in whole.get("pretokenizers", [whole]))
    return _PRE_TOKENIZERS.get(tuple(rules))


def to_gguf(folder: str, out: str, name: str, type: str | None = None, vocabulary_only: bool = False) -> None:
    """Without a `type`, in the 16 bits that keep most of the stored values."""
    gguf.MODEL_ARCH, gguf.MODEL_TENSOR = _WithAnyMember(gguf.MODEL_ARCH), _WithAnyMember(gguf.MODEL_TENSOR)  # type: ignore[misc, assignment, unused-ignore]
    library = get_conversion(hparams={}, auto_update=False)
    config = library.ModelBase.load_hparams(Path(folder), False)
    architecture = library.get_model_architecture(config, library.ModelType.TEXT)
    base: Any = library.get_model_class(architecture) if library.is_supported(architecture) else None
    if base is None or base.model_arch not in gguf.MODEL_ARCH_NAMES:
        sys.exit(f"llama.cpp's converter does not know the architecture {architecture}")

    class Converter(base):
        model_arch = base.model_arch

        def get_vocab_base_pre(self, tokenizer: Any) -> str:
            try:
                return super().get_vocab_base_pre(tokenizer)
            except NotImplementedError:
                return _pre_tokenizer(tokenizer) or sys.exit("llama.cpp does not know its pre-tokenizer")

        def get_vocab_base(self) -> Any:
            tokens, rows = len(AutoTokenizer.from_pretrained(folder)), self.hparams.get("vocab_size")
            if rows and tokens > rows:
                sys.exit(f"it has {tokens:,} tokens and {rows:,} embeddings. Mend that with resize_token_embeddings")
            return super().get_vocab_base()

        def set_vocab(self) -> None:
            try:
                super().set_vocab()
            except FileNotFoundError:  # The architecture usually has a SentencePiece model.
                if not _pre_tokenizer(AutoTokenizer.from_pretrained(folder)):
                    sys.exit(_NO_SENTENCEPIECE)
                library.module.TextModel.set_vocab(self)
            # Without that file some converters give every token one score, which splits texts differently.
            written = {key: entry.value for key, entry in self.gguf_writer.kv_data[0].items()}
            if written.get("tokenizer.ggml.model") == "llama" and len({*written["tokenizer.ggml.scores"]}) == 1:
                sys.exit(_NO_SENTENCEPIECE)

    file_type = gguf.LlamaFileType[{None: "GUESSED", "F32": "ALL_F32"}.get(type, f"MOSTLY_{type}")]
    converter = Converter(Path(folder), file_type, Path(out), model_name=name)
    if architecture == "GPT2LMHeadModel":  # transformers has dropped this key.
        converter.hparams.setdefault("n_ctx", converter.hparams["n_positions"])
    converter.write_vocab() if vocabulary_only else converter.write()


def to_compressed_tensors(folder: str, out: str, scheme: str, group_size: int, trust_remote_code: bool) -> None:
    """Round-to-nearest, which needs no data."""
    model = AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True, trust_remote_code=trust_remote_code)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    options = {"scheme": scheme, "group_size": group_size, "trust_remote_code": trust_remote_code}
    quantizer = auto_round.AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **options)
    Path(quantizer.quantize_and_save("quantized", format="llm_compressor")[1]).replace(out)


if __name__ == "__main__":
    convert: Any = to_gguf if sys.argv[1] == "gguf" else to_compressed_tensors
    convert(**json.loads(sys.argv[2]))

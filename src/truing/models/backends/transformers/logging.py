"""Silencing the progress bars and warnings of transformers, and turning its errors into `InputError`."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from truing.core.errors import InputError, first_line


@contextmanager
def quietly(logs: Any = transformers.logging) -> Iterator[None]:
    """Keeps the bars and advice of transformers out of ours. Each fault that it would only log, we test for."""
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    spreading = logging.getLogger("accelerate.big_modeling")
    was_disabled, spreading.disabled = spreading.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        spreading.disabled = was_disabled
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


@contextmanager
def loading(name: str, part: str, fix: str = "") -> Iterator[None]:
    try:
        with quietly():
            yield
    except torch.OutOfMemoryError:
        fix = "Try --dtype bfloat16, --device all, a lower --device-memory, or --device cpu."
        raise InputError(f"{name} does not fit the device's memory. {fix}") from None
    except ImportError as error:
        said = first_line(error).partition(". You can install")[0]
        raise InputError(f"{name} needs another package: {said}. Install it and try again.") from None
    except Exception as error:  # transformers and tokenizers raise many types, bare Exception among them.
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} needs its own Python code. Read it, then pass --trust-remote-code.") from None
        fix = fix or "Check that its files are whole, and that transformers supports it."
        raise InputError(f"Cannot load the {part} of {name}: {first_line(error)}. {fix}") from None

"""Real Hugging Face tokenizers that need no download."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertTokenizerLegacy, GPT2Tokenizer, PreTrainedTokenizerFast

WORDS = ["[UNK]", "the", "cat", "sat", "[PAD]", "on", "a", "mat"]


def tokenizer(side="right"):
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", padding_side=side)


def python_tokenizer(size=30_000):
    """A tokenizer that is written in Python, with a vocabulary of `size` words."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "vocab.txt")
        path.write_text("\n".join(f"w{n}" for n in range(size)))
        return BertTokenizerLegacy(str(path))


def byte_pair_tokenizer(size=30_000):
    """A fast tokenizer that also keeps its vocabulary and its merges in Python."""
    merges = [("w", str(n)) for n in range(size // 2)]
    words = ["w", *(end for _, end in merges), *map("".join, merges)]
    return GPT2Tokenizer(vocab={word: n for n, word in enumerate(words)}, merges=merges)

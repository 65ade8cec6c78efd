"""From the publisher's Parquet files to GPT-2's tokens."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.runner.errors import UsageError

VOCABULARY = 50_257
END_OF_TEXT = "<|endoftext|>"
HUB_TOKENIZER = "openai-community/gpt2"
_BLOCK_DOCUMENTS = 64


def _from_folder(given: Path) -> Any:
    from tokenizers import Tokenizer

    path = given / "tokenizer.json" if given.is_dir() else given
    if not path.is_file():
        raise UsageError(
            f"--tokenizer {given} holds no tokenizer.json. Give a copy of {HUB_TOKENIZER} from "
            "Hugging Face, or leave the flag out to download it."
        )
    try:
        return Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"{path} is no tokenizer ({error}). Copy it again.") from None


def _from_hub() -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_pretrained(HUB_TOKENIZER)
    except Exception as error:  # Whatever the hub's client and its transport raise.
        raise UsageError(
            f"Could not fetch the tokenizer {HUB_TOKENIZER} from Hugging Face ({error}). Run the "
            "command again, or give a folder with its tokenizer.json as --tokenizer."
        ) from None


def keep_tokenizer(given: Path | None, copy: Path) -> list[str]:
    """Save the tokenizer where all jobs find it, and return its departures."""
    tokenizer = _from_folder(given) if given else _from_hub()
    compiled, name = tokenizer.compile(), given or HUB_TOKENIZER
    vocabulary = compiled.get_vocab()
    if END_OF_TEXT not in vocabulary or max(vocabulary.values()) >= VOCABULARY:
        raise UsageError(
            f"The tokenizer {name} does not fit the model, which needs {END_OF_TEXT} and ids "
            f"below {VOCABULARY:,}. Give a copy of {HUB_TOKENIZER}."
        )
    tokenizer.save(str(copy))
    gpt2 = _encode(compiled, ["Hello world"])[0].tolist() == [15496, 995, VOCABULARY - 1]
    return (
        [] if gpt2 and len(vocabulary) == VOCABULARY else ["data: a tokenizer that is not GPT-2's"]
    )


def _encode(tokenizer: Any, texts: Sequence[str]) -> list[NDArray[np.uint16]]:
    end = tokenizer.token_to_id(END_OF_TEXT)
    encoded = tokenizer.encode_batch(texts, add_special_tokens=False, padding=None, truncation=None)
    return [np.array([*encoding.ids, end], np.uint16) for encoding in encoded]


def _unreadable(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is cut off or no Parquet file ({error}). Download it again.")


def group_sizes(path: Path) -> list[int]:
    """Return the unpacked bytes of each of the file's row groups."""
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            kinds, metadata = {f.name: f.type for f in file.schema_arrow}, file.metadata
    except (pa.ArrowException, OSError) as error:
        raise _unreadable(path, error) from None
    if kinds.get("text") not in (pa.string(), pa.large_string(), pa.string_view()):
        raise UsageError(
            f"{path} has no column of strings called 'text', only {', '.join(kinds)}. Rename the "
            "column, or move the file away."
        )
    return [metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)]


def _texts(path: Path, groups: range) -> Iterator[list[str]]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            row = sum(file.metadata.row_group(i).num_rows for i in range(groups.start))
            for block in file.iter_batches(_BLOCK_DOCUMENTS, groups, ["text"], use_threads=False):
                texts = []
                for value in block["text"]:
                    row += 1
                    texts.append(value.as_py())
                yield [text for text in texts if text]
    except UnicodeDecodeError:
        raise UsageError(f"{path}, row {row}: its text is not UTF-8. Download it again.") from None
    except (pa.ArrowException, OSError) as error:
        raise _unreadable(path, error) from None


def documents(path: Path, groups: range, tokenizer_file: Path) -> Iterator[NDArray[np.uint16]]:
    """Yield the tokens of each text in these row groups that is not empty."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file)).compile()
    for texts in _texts(path, groups):
        yield from _encode(tokenizer, texts)

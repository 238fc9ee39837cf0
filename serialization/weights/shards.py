"""Hugging Face's way of storing a model: a folder with one safetensors file, or with several
(shards) and a JSON index that says which tensor is in which.
"""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from sdgraph.base.errors import FormatError
from sdgraph.serialization.atomic_files import refuse_lfs_pointer
from sdgraph.serialization.file_limits import MAX_HEADER_BYTES

NO_PICKLES = "pickles are never read, so write a state_dict with safetensors.torch.save_file"
_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")
_SHARD = re.compile(r"-\d+-of-\d+\b")


class Index(NamedTuple):
    """The path of the shard that holds each tensor, and the index's free-form metadata."""

    shards: dict[str, Path]
    metadata: dict[str, Any]


def find_in_folder(folder: Path) -> Path:
    """The file or index that holds a model's weights: that with the usual name, or the only one."""
    names = sorted(x.name for x in folder.iterdir() if not x.name.startswith("."))
    files = [name for name in names if name.endswith(".safetensors")]
    indexes = [name for name in names if ".safetensors.index." in name and name.endswith(".json")]
    whole = indexes + [name for name in files if not _SHARD.search(name)]
    found = [name for name in whole if name in _USUAL_NAMES] or whole
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise FormatError(f"it has several sets of weights, so pass one of: {', '.join(found)}")
    if files:
        raise FormatError(f"it has shards, such as {files[0]}, but no {_USUAL_NAMES[1]}")
    pickles = any(name.endswith((".bin", ".pt", ".pth")) for name in names)
    advice = NO_PICKLES if pickles else "pass the path of the file that holds the weights"
    raise FormatError(f"it is a folder with no .safetensors file; {advice}")


def read_index(path: Path) -> Index:
    """Read an index, and check that all its shards are safetensors files in its own folder."""
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(MAX_HEADER_BYTES))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is cut short, damaged or not JSON ({error})") from None
    if not isinstance(document, dict) or not isinstance(document.get("weight_map"), dict):
        raise FormatError("it is not an index of shards, since it has no 'weight_map'")
    shards = {name: path.parent / _checked(shard) for name, shard in document["weight_map"].items()}
    if missing := sorted(shard.name for shard in set(shards.values()) if not shard.is_file()):
        raise FormatError(f"these shards are missing from its folder: {', '.join(missing)}")
    metadata = document.get("metadata")
    return Index(shards, metadata if isinstance(metadata, dict) else {})


def _checked(shard: object) -> str:
    # Only the text is checked, since the Hub's cache links each file to one outside its folder.
    # Windows' rules know both separators and drives, so they are the stricter on every system.
    if not isinstance(shard, str) or not shard.isprintable() or len(shard) > 255:
        raise FormatError(f"the name of a shard must be a file's name, got {shard!r:.80}")
    if (parsed := PureWindowsPath(shard)).anchor or ".." in parsed.parts:
        raise FormatError(f"the shard {shard!r} is outside the folder of the index")
    if parsed.suffix != ".safetensors":
        raise FormatError(f"the shard {shard!r} is not a .safetensors file; {NO_PICKLES}")
    return shard

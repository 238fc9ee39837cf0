"""Loads mutated files. Each must give a sound result or a `FormatError`, in little time and memory.

The tests run a sample. For a longer run:

    python -m tests.serialization.fuzz 20000
"""

import argparse
import collections
import io
import json
import random
import signal
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np

import sdgraph as sd
from tests.ops.record import Built, all_records
from tests.serialization.graphs import account, read_parts, reloaded, write_parts

NUMBERS = [0, 1, -1, 2, 3, 64, 65, 10**6, 2**31 - 1, 2**32, 2**63, 2**64, -(2**63), 10**400]
NUMBERS += [0.5, -0.0, 1e308, {"$float": "nan"}, {"$float": "-inf"}]
NUMBERS += [{"$dim": [[1, "n"]]}, {"$dim": [[-1, "n", "n"], [3]]}, {"$dim": [[1, ["floor", 1, 0]]]}]
OTHERS = [None, True, "", "\ud800", "float64", "bool", "O", "state", "backward", "os.system"]
OTHERS += [[], [[]], {}, [1] * 100, {"$dim": []}, {"$config": ["init.normal", {}]}, {"$x": 1}]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        # Lengths and directories lie at the two ends.
        near = rng.randrange(min(len(data), rng.choice([8, 200, len(data)])) or 1)
        at, span = rng.choice([near, max(len(data) - 1 - near, 0)]), rng.choice([1, 2, 4, 8, 64])
        match rng.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + span]
            case 2:
                data[at:at] = rng.randbytes(span)
            case 3:
                data[at : at + span] = rng.choice([b"\0", b"\xff", b"9"]) * span
            case _ if data:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def places(data):
    """Every list or dict in JSON data, with each of its keys."""
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def mutate_json(data, rng):
    for _ in range(rng.choice([1, 1, 2, 3])):
        found = list(places(data))
        configs = [parent[key] for parent, key in found if key in ("properties", "shape")]
        inside = [place for c in configs if isinstance(c, dict | list) for place in places(c)]
        if not found:
            break
        parent, key = rng.choice(rng.choice([found, inside or found]))
        alike = [other[k] for other, k in found if type(other[k]) is type(parent[key])]
        value = rng.choice(rng.choice([NUMBERS, NUMBERS, OTHERS, alike]))
        value = rng.choice(sd.registered_ops()) if key == "op" else json.loads(json.dumps(value))
        match rng.randrange(8):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, list):
                parent.insert(key, value)
            case _:
                parent[key] = value
    return data


def mutate_tensor_header(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    tensors = {name: entry for name, entry in header.items() if name != "__metadata__"}
    if rng.random() < 0.3:
        rng.choice(list(tensors.values()))["dtype"] = rng.choice(["I32", "BF16", "F8_E5M2", "F4"])
    else:
        header = {k: v for k, v in header.items() if k not in tensors} | mutate_json(tensors, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def mutate_member(data, rng):
    """Change one array of an npz file, and give it a correct checksum."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            member = old.read(name)
            new.writestr(name, mutate_bytes(member, rng) if name == chosen else member)
    return result.getvalue()


def small_graph():
    """Has every field of the format. The records bring the ops."""
    g = sd.Graph()
    h = sd.layers.dense(sd.nn.dropout(g.placeholder("x", ("n", 2)), 0.5), 3, name="fc")
    half = g.parameter("half", value=np.float16(0.5)).freeze()
    loss = sd.sum(sd.where(g.constant([True, False, True]), h, half))
    g.state("empty", (0, 3), "int64")
    g.outputs = [sd.recompute(sd.tanh, loss), sd.grad(loss, g["fc/bias"])]
    return g


class Fuzzer:
    """Each method in `KINDS` loads one mutated file, and checks what it gets."""

    KINDS = ("damaged_graph", "edited_tensor_header", "edited_graph", "edited_record", "weights")

    def __init__(self, folder):
        self.folder, self.graph = folder, small_graph()
        self.account = account(self.graph)
        self.records = [record for records in all_records().values() for record in records]
        sd.save(self.graph, folder / "sample.sdg")
        sd.save_weights(self.graph, folder / "sample.safetensors")
        sd.save_weights(self.graph, folder / "sample.npz")
        np.savez_compressed(folder / "compressed.npz", **np.load(folder / "sample.npz"))
        self.target = small_graph()

    def run(self, kind, seed):
        """Whether the file loaded."""
        try:
            with warnings.catch_warnings(action="ignore"):
                getattr(self, kind)(random.Random(seed))
        except sd.FormatError:
            return False
        return True

    def mutated(self, name, mutate, rng):
        path = self.folder / f"mutated{Path(name).suffix}"
        path.write_bytes(mutate((self.folder / name).read_bytes(), rng))
        return path

    def damaged_graph(self, rng, mutate=mutate_bytes):
        assert account(sd.load(self.mutated("sample.sdg", mutate, rng))) == self.account

    def edited_tensor_header(self, rng):
        self.damaged_graph(rng, mutate_tensor_header)

    def edited_graph(self, rng, name="sample.sdg"):
        content, tensors = read_parts(self.folder / name)
        write_parts(self.folder / "mutated.sdg", mutate_json(content, rng), tensors)
        loaded = sd.load(self.folder / "mutated.sdg")
        try:
            assert account(reloaded(loaded, self.folder)) == account(loaded)
        except sd.FormatError as error:
            raise AssertionError("what was loaded does not survive a second file") from error

    def edited_record(self, rng):
        record = rng.choice(self.records)
        built = Built(record, rng.choice(record.cases), symbolic=rng.random() < 0.5)
        if built.differentiable and rng.random() < 0.5:
            y = next(y for y in built.outputs if y.dtype.kind == "f")
            sd.grad(y, built.inputs, cotangent=y, allow_unused=True)
        sd.save(built.graph, self.folder / "record.sdg")
        self.edited_graph(rng, "record.sdg")

    def weights(self, rng):
        name = rng.choice(["sample.safetensors", "sample.npz", "compressed.npz"])
        structured = mutate_member if name.endswith(".npz") else mutate_tensor_header
        mutate = rng.choice([mutate_bytes, structured])
        sd.load_weights(self.target, self.folder / name)
        try:
            sd.load_weights(self.target, self.mutated(name, mutate, rng))
        except sd.FormatError:
            assert self.values(self.target) == self.values(self.graph)
            raise
        if name.endswith(".npz") and mutate is mutate_bytes:  # safetensors has no checksums
            assert self.values(self.target) == self.values(self.graph)

    @staticmethod
    def values(graph):
        return [leaf.value.tobytes() for leaf in graph.leaves if leaf.kind != "placeholder"]


class Hang(BaseException):
    """Not an `Exception`, so that no reader takes it for a fault of the file."""


def main(fuzzer_class=Fuzzer):
    import resource  # POSIX's, like the timer. The sample that the tests run needs neither

    def hang(*_):
        raise Hang

    kinds = fuzzer_class.KINDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    signal.signal(signal.SIGPROF, hang)
    tally = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = fuzzer_class(Path(folder))
        for seed in range(options.first, options.first + options.count):
            kind = options.kinds[seed % len(options.kinds)]
            signal.setitimer(signal.ITIMER_PROF, 5)
            try:
                tally[kind, "loaded" if fuzzer.run(kind, seed) else "refused"] += 1
            except (Exception, Hang) as error:
                tally[kind, "FAILED"] += 1
                print(f"--first {seed} --kinds {kind}: {error!r:.200}", flush=True)
                if options.count == 1:
                    raise
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
    for (kind, outcome), count in sorted(tally.items()):
        print(f"{kind:22}{outcome:9}{count:6}")
    raise SystemExit(any(outcome == "FAILED" for _, outcome in tally))


if __name__ == "__main__":
    main()

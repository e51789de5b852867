"""Records how each operator of torch's op_db behaves on "cuda".

`python record_operators.py OUT.json.gz [WORKERS] [EVERY]`.

It runs on a real card and under the simulation alike. It records kinds of outcome, never values. Its logs stay in
OUT.json.gz.parts, from which a run with the same WORKERS goes on.
"""

import gzip
import itertools
import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from outcomes import raised

DTYPES = ("float32", "float16", "bfloat16", "float64", "complex64", "int64", "int32", "uint8", "bool")


def work(shard, shards, log):
    """Probe this shard's operators that the log does not have yet, and append a line of JSON for each outcome."""
    import torch
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.utils import _pytree as tree
    from torch.utils._python_dispatch import TorchDispatchMode

    warnings.simplefilter("ignore")

    class Culprit(TorchDispatchMode):
        """Notes the first of torch's own operators that raises."""

        name = None

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            try:
                return func(*args, **(kwargs or {}))
            except Exception:
                self.name = self.name or str(func)
                raise

    def tensors(value):
        return [leaf for leaf in tree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]

    def signature(call):
        """Return a text that tells one call of an operator from another, in the same way on every machine."""

        def word(leaf):
            if isinstance(leaf, torch.Tensor):
                return f"{str(leaf.dtype)[6:]}{list(leaf.shape)}{'' if leaf.is_cuda else '@cpu'}"
            return repr(leaf) if isinstance(leaf, (bool, str, type(None), torch.dtype)) else type(leaf).__name__

        return f"{', '.join(map(word, tree.tree_leaves(call)))} {sorted(call[1])}".replace("cuda:0", "cuda")

    def describe(tensor):
        dense = tensor.layout == torch.strided and not tensor.is_nested
        layout = ("contiguous" if tensor.is_contiguous() else "strided") if dense else "other"
        return f"{tensor.device.type} {str(tensor.dtype)[6:]} {layout}"

    def outcome(action):
        try:
            result = action()
            torch.cuda.synchronize()
            return {"gives": result}
        except BaseException as error:
            return raised(error)

    def changed(call, change):
        """Return a copy of a call in which `change(position, tensor)` has replaced each tensor."""
        leaves, spec = tree.tree_flatten(call)
        return tree.tree_unflatten(
            [change(n, x.detach().clone()) if isinstance(x, torch.Tensor) else x for n, x in enumerate(leaves)], spec
        )

    def run(op, call, change=lambda n, x: x):
        args, kwargs = changed(call, change)
        return [describe(each) for each in tensors(op(*args, **kwargs))[:3]]

    def other_layout(n, x):
        if x.layout != torch.strided or x.ndim < 2:
            return x
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.mT.contiguous().mT

    def under(switch, op, call, backward):
        """Return the outcome of a call while `switch` is on, with the operator that raised, if one did."""
        args, kwargs = changed(
            call, lambda n, x: x.requires_grad_() if backward and n == 0 and x.is_floating_point() else x
        )
        culprit = Culprit()

        def action():
            switch(True)
            try:
                with culprit:
                    results = [each for each in tensors(op(*args, **kwargs)) if each.requires_grad]
                    if backward and results:
                        torch.autograd.backward(results, [torch.ones_like(each) for each in results])
            finally:
                switch(False)

        found = outcome(action)
        return found | {"in": culprit.name} if "raises" in found else found

    def calls_of(op, dtype, most):
        """Return at most `most` of an operator's sample calls, by signature."""
        try:
            samples = list(itertools.islice(op.sample_inputs("cuda", dtype), 48))
        except BaseException:
            return {}
        calls = {
            signature(call): call
            for call in (([s.input, *s.args], dict(s.kwargs)) for s in reversed(samples))
            if all(each.numel() for each in tensors(call))
        }
        # The largest first, and then those with the most tensors.
        order = sorted(calls, key=lambda key: (-max([t.ndim for t in tensors(calls[key])] or [0]), key))
        busiest = sorted(calls, key=lambda key: (-len(tensors(calls[key])), key))
        in_turns = itertools.chain(*zip(order, busiest, order[::-1], strict=False))
        chosen = list(dict.fromkeys(in_turns))[:most]
        return {key: calls[key] for key in chosen}

    def probes(op):
        """Yield the kind, the key and the function of each probe of an operator."""
        for name in DTYPES:
            for key, call in calls_of(op, getattr(torch, name), 1).items():
                yield "dtype", key, lambda: outcome(lambda: run(op, call))
        dtype = (
            torch.float32 if torch.float32 in op.supported_dtypes("cpu") | op.supported_dtypes("cuda") else torch.int64
        )
        calls = calls_of(op, dtype, 6)
        for key, call in calls.items():
            yield "result", key, lambda: outcome(lambda: run(op, call))
            yield "layout", key, lambda: outcome(lambda: run(op, call, other_layout))
            yield "autocast", key, lambda: outcome(torch.autocast("cuda", torch.float16)(lambda: run(op, call)))
            yield "sync", key, lambda: under(lambda on: torch.cuda.set_sync_debug_mode(2 * on), op, call, False)
            yield (
                "deterministic",
                key,
                lambda: under(torch.use_deterministic_algorithms, op, call, op.supports_autograd),
            )
        for key, call in calls.items():
            places = [n for n, x in enumerate(tree.tree_leaves(call)) if isinstance(x, torch.Tensor) and x.is_cuda]
            if len(places) < 2:
                continue
            for place in places[:5]:
                yield (
                    "mixed",
                    f"{key} with {place} on the host",
                    lambda: outcome(lambda: run(op, call, lambda n, x: x.cpu() if n == place else x)),
                )

    begun = {json.loads(line)["op"] for line in Path(log).read_text().splitlines()}
    with open(log, "a", buffering=1) as out:
        for op in op_db:
            if op.full_name in begun or sum(op.full_name.encode()) % shards != shard:
                continue
            print(json.dumps({"op": op.full_name}), file=out)
            for kind, key, probe in probes(op):
                print(json.dumps({"op": op.full_name, "kind": kind, "key": key, **probe()}), file=out)
                if "raises" in outcome(lambda: None):  # the context is dead
                    sys.exit(3)


def main(path, workers="1", every="1"):
    folder = Path(f"{path}.parts")
    folder.mkdir(exist_ok=True)

    def shard(number):
        log = folder / str(number)
        log.touch()
        command = [sys.executable, __file__, "--work", str(number * int(every)), str(int(workers) * int(every)), log]
        # A worker whose context has died is started again, for as long as each gets further than the last.
        while True:
            size_before = log.stat().st_size
            has_finished = subprocess.run(command).returncode == 0
            if has_finished or log.stat().st_size == size_before:
                break
        return [json.loads(line) for line in log.read_text().splitlines()]

    table = {}
    with ThreadPoolExecutor(int(workers)) as pool:
        for row in itertools.chain(*pool.map(shard, range(int(workers)))):
            if "kind" in row:
                table.setdefault(row.pop("op"), {}).setdefault(row.pop("kind"), {})[row.pop("key")] = row
    Path(path).write_bytes(gzip.compress(json.dumps(table, sort_keys=True, indent=0).encode(), mtime=0))
    print(len(table), "operators,", sum(len(rows) for kinds in table.values() for rows in kinds.values()), "outcomes")


if __name__ == "__main__":
    if sys.argv[1] == "--work":
        work(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    else:
        main(*sys.argv[1:])

"""The long mode of the mutation test: damaged_files.py COUNT [SEED]

Each batch has a process of its own, with 4 GiB. A file that takes 15 s of CPU time counts as a hang.
"""

import multiprocessing
import resource
import signal
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import onnxlower  # noqa: F401  (before the folder of the same name in tests is on the path)

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))

from damage import fault

SECONDS, BYTES, BATCH = 15, 4 << 30, 500


def work(seeds, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            pipe.send(fault(seed, folder))


def faults(seeds):
    while seeds:
        reader, writer = multiprocessing.Pipe(duplex=False)
        (
            child := multiprocessing.get_context("fork").Process(target=work, args=[seeds[:BATCH], writer])
        ).start()
        writer.close()
        for done, seed in enumerate(seeds[:BATCH], 1):  # noqa: B007
            try:
                yield seed, reader.recv()
            except EOFError:
                child.join()
                yield (
                    seed,
                    "a hang"
                    if child.exitcode == -signal.SIGPROF
                    else f"a crash, with status {child.exitcode}",
                )
                break
        child.join()
        seeds = seeds[done:]


if __name__ == "__main__":
    count, name, kinds = int(sys.argv[1]), "".join(sys.argv[2:]) or "0", defaultdict(list)
    for seed, found in faults([f"{name}.{number}" for number in range(count)]):
        if found:
            kinds[found.partition(": ")[0]].append(f"{seed} {found.partition(': ')[2][:100]}")
    for kind, rows in kinds.items():
        print(f"{kind}, {len(rows)} times:", *rows, sep="\n  ")
    print(
        f"{sum(map(len, kinds.values()))} of {count} damaged files give a traceback, a hang or a wrong result"
    )
    sys.exit(bool(kinds))

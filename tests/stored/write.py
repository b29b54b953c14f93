"""Store each run with a release, and record what that release computes from the file.

    MINITENSOR_CUDA=emulated PYTHONPATH=RELEASE:RELEASE/kernels python tests/stored/write.py 0.1

RELEASE is a checkout of that version. Files that exist are never written again: users have their like.
"""

import json
import sys
from pathlib import Path

from runs import RUNS

folder = Path(__file__).parent / sys.argv[1]
folder.mkdir(exist_ok=True)
record = folder / "results.json"
results = json.loads(record.read_text()) if record.exists() else {}
for name, run in RUNS.items():
    if name not in results:
        run.write(path := folder / f"{name}.{run.suffix}")
        results[name] = [[float(f"{x:.7g}") for x in values] for values in run.results(path)]
        record.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(x)}' for key, x in results.items()) + "\n}\n")

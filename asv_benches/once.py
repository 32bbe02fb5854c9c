"""Smoke-test the asv suites: run each benchmark once on the installed package, with its first parameter values.

python -m asv_benches.once
"""

import json
import re
import subprocess
from pathlib import Path


def main() -> None:
    command = ["asv", "run", "--python=same", "--quick", "--show-stderr"]
    subprocess.run(["asv", "machine", "--yes"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([*command, "--bench=just-discover"], check=True)
    benchmarks = json.loads(Path(".asv/results/benchmarks.json").read_text())
    del benchmarks["version"]
    first_cases = [
        name + (f"({', '.join(values[0] for values in benchmark['params'])})" if benchmark["params"] else "")
        for name, benchmark in benchmarks.items()
    ]
    plugin_pattern = r"bench_backends\..*\.track_error\('example', 'SFP'\)"
    subprocess.run([*command, f"--bench=^({'|'.join(map(re.escape, first_cases))}|{plugin_pattern})$"], check=True)


if __name__ == "__main__":
    main()
